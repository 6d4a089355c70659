# The commands and the server link a copy of the request reader, so it reaches a model only through
# the public header.
isb_add_layer(requests USES isb_answers)
