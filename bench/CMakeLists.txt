add_executable(product-rate product_rate.c)
target_link_libraries(product-rate PRIVATE isb_cpu)
add_executable(follow-rules follow_rules.c)
target_link_libraries(follow-rules PRIVATE isb_grammar)
