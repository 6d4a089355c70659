# All but main, so that tests can link it.
add_library(isb_cli STATIC batch.c bench.c draft.c durable.c input.c journal.c loaded.c
                           openai_batch.c options.c origin.c output.c reader.c records.c replay.c
                           result.c serve.c trial.c verify.c)
target_link_libraries(isb_cli PUBLIC isb_server PkgConfig::xxhash)

add_executable(isobatch_command main.c)
target_link_libraries(isobatch_command PRIVATE isb_cli)
set_target_properties(isobatch_command PROPERTIES OUTPUT_NAME isobatch)
