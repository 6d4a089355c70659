# The request reader is part of the library. The commands and the server link a copy, so it may call
# only what the public header declares.
isb_add_layer(requests SOURCES failure.c parse.c prompt.c request.c settings.c values.c
              USES isb_json)

add_library(isb_common STATIC terminal.c)
target_link_libraries(isb_common PUBLIC isb_requests isobatch)
