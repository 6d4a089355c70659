# isb_add_test(unit/base.c isb_formats) builds and registers the cmocka program tests/unit_base.
function(isb_add_test source)
    string(REGEX REPLACE "\\.c$" "" name ${source})
    string(REPLACE "/" "_" name ${name})
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_link_libraries(${name} PRIVATE ${ARGN} PkgConfig::cmocka m)
    add_test(NAME ${name} COMMAND ${name})
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# Where the test programs find the CUDA back end.
set(CMAKE_BUILD_RPATH $ORIGIN/..)
include(text.cmake)
include(kernels.cmake)
include(ops.cmake)
include(engine.cmake)
