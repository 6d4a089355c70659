if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_definitions(_GNU_SOURCE ISB_VERSION="${PROJECT_VERSION}")

# A fused multiply-add rounds differently, so the compiler may make none of its own.
string(APPEND CMAKE_C_FLAGS " -ffp-contract=off -fno-fast-math -fno-math-errno")
string(APPEND CMAKE_C_FLAGS " -Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes")
if(ISB_WERROR)
    string(APPEND CMAKE_C_FLAGS " -Werror")
endif()
if(ISB_SANITIZE)
    string(APPEND CMAKE_C_FLAGS
           " -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer")
    # Neither sanitizer sees a variable that was never set, and the stack often holds zeros.
    include(CheckCCompilerFlag)
    check_c_compiler_flag(-ftrivial-auto-var-init=pattern ISB_CAN_FILL_VARIABLES)
    if(ISB_CAN_FILL_VARIABLES)
        string(APPEND CMAKE_C_FLAGS " -ftrivial-auto-var-init=pattern")
    endif()
endif()
