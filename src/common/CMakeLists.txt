# This, the server and the command line see only the library's public header.
add_library(isb_common STATIC failure.c request.c terminal.c values.c)
target_link_libraries(isb_common PUBLIC isobatch isb_json)
