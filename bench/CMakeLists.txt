add_executable(product-rate product_rate.c)
target_link_libraries(product-rate PRIVATE isb_cpu)
