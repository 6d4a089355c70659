# All but main, so that tests can link it. It sees only the library's public header.
add_library(isb_cli STATIC batch.c bench.c failure.c input.c journal.c loaded.c openai_batch.c
                           options.c origin.c output.c reader.c records.c request.c result.c
                           terminal.c trial.c values.c verify.c)
target_link_libraries(isb_cli PUBLIC isobatch isb_server PkgConfig::jansson PkgConfig::xxhash)

add_executable(isobatch_command main.c)
target_link_libraries(isobatch_command PRIVATE isb_cli isb_server)
set_target_properties(isobatch_command PROPERTIES OUTPUT_NAME isobatch)
