# The commands and the server. They reach a model only through the library's public header.
function(isb_add_app_part name)
    file(GLOB sources CONFIGURE_DEPENDS ${name}/*.c)
    list(FILTER sources EXCLUDE REGEX "/main\\.c$") # so that tests can link all the rest
    add_library(isb_app_${name} STATIC ${sources})
    target_link_libraries(isb_app_${name} PUBLIC ${ARGN})
endfunction()

isb_add_app_part(base isb_requests isobatch)
isb_add_app_part(openai isb_app_base PkgConfig::crypto)
isb_add_app_part(jobs isb_app_openai PkgConfig::xxhash PkgConfig::utf8proc ${csv_library})
isb_add_app_part(server isb_app_openai PkgConfig::event Threads::Threads)
isb_add_app_part(cli isb_app_jobs isb_app_server PkgConfig::edit)

add_executable(isobatch_command cli/main.c)
target_link_libraries(isobatch_command PRIVATE isb_app_cli)
set_target_properties(isobatch_command PROPERTIES OUTPUT_NAME isobatch)
