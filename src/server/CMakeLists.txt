# Like the command line, whose requests it shares, it sees only the library's public header.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(isb_server STATIC ${sources})
target_link_libraries(isb_server PUBLIC isb_cli PkgConfig::event PkgConfig::crypto Threads::Threads)
