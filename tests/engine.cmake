add_library(test_engines STATIC support/engines.c)
target_include_directories(test_engines PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_engines PUBLIC isb_engine PkgConfig::cmocka)

isb_add_test(unit/base.c isb_formats)
isb_add_test(unit/json.c isb_json)
isb_add_test(unit/penalties.c isb_engine)
set_tests_properties(unit_penalties PROPERTIES TIMEOUT 60)
isb_add_test(unit/shapes.c isb_model)
isb_add_test(unit/pages.c isb_engine)
isb_add_test(unit/engine.c test_engines)
isb_add_test(unit/turns.c test_engines)
isb_add_test(unit/footprint.c test_engines)
isb_add_test(unit/training.c test_engines)
isb_add_test(same/states.c test_engines)
isb_add_test(same/windows.c test_engines)
isb_add_test(same/shared_scores.c test_engines)
isb_add_test(same/schedules.c test_engines)
isb_add_test(same/drafts.c test_engines)
isb_add_test(same/overlap.c test_engines)
isb_add_test(unit/drafts.c isb_engine)

# The same schedules must catch a back end whose sums depend on the batch.
add_library(split_sums OBJECT support/split_sums.c)
target_link_libraries(split_sums PUBLIC isb_engine)
target_link_options(split_sums INTERFACE -Wl,--wrap=isb_cpu_open)
add_executable(same_schedules_faulty same/schedules.c)
target_include_directories(same_schedules_faulty PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(same_schedules_faulty PRIVATE split_sums test_engines)
add_test(NAME same_schedules_catch_split_sums
         COMMAND same_schedules_faulty no_schedule_changes_qwen2)
set_tests_properties(same_schedules_catch_split_sums PROPERTIES
                     PASS_REGULAR_EXPRESSION "differs from its run alone"
                     ENVIRONMENT "ISOBATCH_TEST_DEVICE=cpu;ASAN_OPTIONS=detect_leaks=0")
