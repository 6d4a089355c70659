isb_add_test(unit/text.c isb_text)
isb_add_test(unit/answers.c isb_answers)
isb_add_test(unit/mailbox.c isb_app_server)

# The command line over a back end whose sums depend on the batch, which `verify` must catch.
add_executable(isobatch_faulty ${PROJECT_SOURCE_DIR}/src/app/cli/main.c)
foreach(part base cli jobs openai server)
    target_sources(isobatch_faulty PRIVATE $<TARGET_OBJECTS:isb_app_${part}>)
endforeach()
target_link_libraries(isobatch_faulty PRIVATE split_sums isb_requests isb_engine PkgConfig::event
                                              PkgConfig::edit ${csv_library})

# Driven by fuzz/test_pytorch_damage.py.
add_executable(damage_checkpoint fuzz/damage_checkpoint.c)
target_link_libraries(damage_checkpoint PRIVATE isb_formats PkgConfig::xxhash)

# Driven by fuzz/test_allocations.py.
add_executable(fail_allocations fuzz/fail_allocations.c)
target_link_libraries(fail_allocations PRIVATE isb_engine)
foreach(name malloc calloc realloc strdup strndup posix_memalign free mmap munmap)
    target_link_options(fail_allocations PRIVATE -Wl,--wrap=${name})
endforeach()

# Only so that clang-tidy finds them: fuzz/test_fuzzers.py builds these, with clang.
file(GLOB fuzz_targets CONFIGURE_DEPENDS fuzz/targets/*.c)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${fuzz_targets})
target_link_libraries(fuzz_targets PRIVATE isb_text)
