isb_add_test(unit/text.c isb_text)

# The command line over a back end whose sums depend on the batch, which `verify` must catch.
add_executable(isobatch_faulty ${PROJECT_SOURCE_DIR}/src/cli/main.c $<TARGET_OBJECTS:isb_cli>
                               $<TARGET_OBJECTS:isb_server>)
target_link_libraries(isobatch_faulty PRIVATE split_sums isb_engine PkgConfig::event)

# Driven by fuzz/test_pytorch_damage.py.
add_executable(damage_checkpoint fuzz/damage_checkpoint.c)
target_link_libraries(damage_checkpoint PRIVATE isb_formats PkgConfig::xxhash)
isb_add_test(unit/parts.c isb_server)
