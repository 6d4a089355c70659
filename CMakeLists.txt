cmake_minimum_required(VERSION 3.22)
project(isobatch VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Inference in which every sequence gets the bits it would get alone")

option(ISB_TESTS "Build the tests and benchmarks" OFF)
option(ISB_CUDA "Build the CUDA back end if nvcc is found" ON)
option(ISB_WERROR "Treat warnings as errors" OFF)
option(ISB_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

add_subdirectory(src/base)
add_subdirectory(src/formats)
add_subdirectory(src/text)
add_subdirectory(src/backend)
add_subdirectory(src/model)
add_subdirectory(src/engine)
isb_add_public_library()
add_subdirectory(src/cli)
include(cmake/Install.cmake)

if(ISB_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
