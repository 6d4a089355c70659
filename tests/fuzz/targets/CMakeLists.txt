# A project of its own, since libFuzzer needs clang and none of the kernels. See ../test_fuzzers.py.
cmake_minimum_required(VERSION 3.22)
project(isobatch_fuzzers VERSION 0 LANGUAGES C)

set(root ${PROJECT_SOURCE_DIR}/../../..)
include(${root}/cmake/Dependencies.cmake)
add_compile_definitions(_GNU_SOURCE ISB_VERSION="fuzzed")
add_compile_options(-std=c11 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined
                    -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${root}/include ${root}/src)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/app/base/*.c ${root}/src/app/openai/*.c
     ${root}/src/answers/*.c
     ${root}/src/base/*.c ${root}/src/formats/*.c ${root}/src/json/*.c ${root}/src/requests/*.c
     ${root}/src/text/*.c ${root}/src/grammar/*.c ${root}/src/model/adapter/*.c)
list(FILTER sources EXCLUDE REGEX "/parse\\.c$")
foreach(name jobs/input jobs/openai_batch jobs/reader jobs/records jobs/rows jobs/table_reader
             server/head)
    list(APPEND sources ${root}/src/app/${name}.c)
endforeach()
add_library(parsers STATIC harness.c ${sources} ${root}/src/model/config.c
            ${root}/src/model/quantization.c)
target_link_libraries(parsers PUBLIC PkgConfig::jansson PkgConfig::pcre2 PkgConfig::utf8proc
                                     PkgConfig::xxhash PkgConfig::zip PkgConfig::crypto
                                     ${csv_library} m)

foreach(name adapter answers gguf head json packed pytorch requests rule safetensors template
             tiktoken tokenizer)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE parsers)
endforeach()
