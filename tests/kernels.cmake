# The tests of the back end table run on the device that $ISOBATCH_TEST_DEVICE names.
set(rig_sources support/rig.c support/attention_case.c support/experts_case.c
                support/product_case.c support/quantised_case.c support/sampler_case.c)
add_library(kernel_rig STATIC ${rig_sources})
target_include_directories(kernel_rig PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kernel_rig PUBLIC isb_backend)

foreach(kernel attention experts product sampler)
    isb_add_test(right/${kernel}.c kernel_rig)
    isb_add_test(same/${kernel}.c kernel_rig)
endforeach()
isb_add_test(same/quantised_product.c kernel_rig)
isb_add_test(same/slabs.c kernel_rig)
isb_add_test(same/sharing.c kernel_rig)
isb_add_test(right/mappings.c kernel_rig m)
foreach(unit device pool system)
    isb_add_test(unit/cpu_${unit}.c isb_cpu)
endforeach()

add_executable(decode_blocks support/decode_blocks.c)
target_link_libraries(decode_blocks PRIVATE isb_base)

set(digest_sources same/cpu_digests.c support/recurrent_case.c ${rig_sources})
add_executable(same_cpu_digests ${digest_sources})
target_compile_definitions(same_cpu_digests PRIVATE RIG_CPU_ONLY)
target_include_directories(same_cpu_digests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(same_cpu_digests PRIVATE isb_cpu)
add_test(NAME same_cpu_digests COMMAND same_cpu_digests)

# The same digests on emulated CPUs. Sanitizers do not run under qemu.
if(ISB_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    return()
endif()

function(isb_skip_test name reason)
    message(STATUS "${name} will be skipped: ${reason}")
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

find_program(ISB_QEMU_X86 qemu-x86_64)
if(ISB_QEMU_X86)
    add_test(NAME same_cpu_digests_without_fma
             COMMAND ${ISB_QEMU_X86} -cpu Nehalem $<TARGET_FILE:same_cpu_digests> scalar)
    # Only the choice: qemu 7.2 does not give AVX2 the bits that real CPUs give.
    add_executable(unit_cpu_dispatch unit/cpu_dispatch.c)
    target_link_libraries(unit_cpu_dispatch PRIVATE isb_cpu)
    function(isb_test_dispatch name cpu expected)
        add_test(NAME unit_cpu_dispatch_${name}
                 COMMAND ${ISB_QEMU_X86} -cpu ${cpu} $<TARGET_FILE:unit_cpu_dispatch> ${expected})
    endfunction()
    isb_test_dispatch(hygon Haswell,vendor=HygonGenuine avx2)
    isb_test_dispatch(centaur Haswell,vendor=CentaurHauls avx2)
    isb_test_dispatch(without_avx2 Haswell,-avx2 scalar)
    isb_test_dispatch(without_saved_registers Haswell,-xsave scalar)
else()
    isb_skip_test(same_cpu_digests_without_fma "install qemu-user")
endif()

find_program(ISB_QEMU_ARM qemu-aarch64)
find_program(ISB_ARM_COMPILER aarch64-linux-gnu-gcc)
if(ISB_QEMU_ARM AND ISB_ARM_COMPILER)
    set(cpu ${PROJECT_SOURCE_DIR}/src/backend/cpu)
    set(base ${PROJECT_SOURCE_DIR}/src/base)
    file(GLOB arm_sources ${cpu}/*.c)
    list(APPEND arm_sources ${cpu}/isa/scalar.c ${cpu}/isa/neon.c ${cpu}/isa/integers_scalar.c
         ${base}/blocks.c ${base}/error.c ${base}/utf8.c)
    separate_arguments(flags UNIX_COMMAND "${CMAKE_C_FLAGS}")
    list(FILTER flags INCLUDE REGEX "^-(W[^lp]|ffp-contract|fno-.*math)")
    set(program ${CMAKE_CURRENT_BINARY_DIR}/same_cpu_digests_neon)
    set(compile ${ISB_ARM_COMPILER} -std=c11 -O2 ${flags} -D_GNU_SOURCE -DRIG_CPU_ONLY -I.
                -I../include -I../src)
    add_custom_command(
        OUTPUT ${program}
        COMMAND ${compile} -march=armv8.2-a+dotprod -c ${cpu}/isa/integers_neon_dot.c
                -o ${program}_dot.o
        COMMAND ${compile} ${digest_sources} ${arm_sources} ${program}_dot.o -static -pthread -lm
                -o ${program}
        # The native program is rebuilt whenever a header or source that they share changes.
        DEPENDS same_cpu_digests ${cpu}/isa/neon.c ${cpu}/isa/neon.h ${cpu}/isa/integers_neon_dot.c
        WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
        COMMENT "Cross-compiling the kernel digests for AArch64")
    add_custom_target(arm_digests ALL DEPENDS ${program})
    add_test(NAME same_cpu_digests_neon COMMAND ${ISB_QEMU_ARM} ${program} neon)
else()
    isb_skip_test(same_cpu_digests_neon "install qemu-user and gcc-aarch64-linux-gnu")
endif()
