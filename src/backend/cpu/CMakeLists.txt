function(isb_add_isa name)
    if(ISB_SANITIZE)
        # A higher level would take minutes to compile, and tracking scopes or filling variables
        # would keep every vector in memory.
        list(APPEND ARGN -O1 -fno-sanitize-address-use-after-scope)
        if(ISB_CAN_FILL_VARIABLES)
            list(APPEND ARGN -ftrivial-auto-var-init=uninitialized)
        endif()
    endif()
    set_source_files_properties(isa/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
    set(isa_sources ${isa_sources} isa/${name}.c PARENT_SCOPE)
endfunction()

isb_add_isa(scalar)
isb_add_isa(integers_scalar -O2)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    isb_add_isa(scalar_fma -mfma)
    isb_add_isa(avx2 ${avx2})
    isb_add_isa(integers_avx2 ${avx2})
    isb_add_isa(avx512 ${avx512})
    isb_add_isa(integers_vnni ${avx512} -mavx512vnni)
    isb_add_isa(avx512bf16 ${avx512} -mavx512bf16)
    isb_add_isa(amx ${avx512} -mamx-tile -mamx-bf16)
else()
    # GCC's early scheduling hoists loads until the product's sums spill.
    isb_add_isa(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
    isb_add_isa(integers_neon_dot -march=armv8.2-a+dotprod
                $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
isb_add_layer(cpu SOURCES ${sources} ${isa_sources} USES isb_base Threads::Threads m)
