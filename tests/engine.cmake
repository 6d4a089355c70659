add_library(test_engines STATIC support/engines.c)
target_include_directories(test_engines PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_engines PUBLIC isb_engine PkgConfig::cmocka)

isb_add_test(unit/base.c isb_formats)
isb_add_test(unit/pages.c isb_engine)
isb_add_test(unit/engine.c test_engines)
isb_add_test(same/schedules.c test_engines)
