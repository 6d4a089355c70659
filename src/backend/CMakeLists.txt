add_subdirectory(cpu)
isb_add_layer(backend SOURCES cuda_loader.c USES isb_cpu ${CMAKE_DL_LIBS})
