find_package(CUDAToolkit REQUIRED)

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# A fused multiply-add rounds differently, so the compiler may make none of its own.
string(APPEND CMAKE_CUDA_FLAGS " --fmad=false -lineinfo -Xfatbin=-compress-all -Xcompiler=-Wall")
if(ISB_WERROR)
    string(APPEND CMAKE_CUDA_FLAGS " -Werror=all-warnings -Xcompiler=-Werror")
endif()

# GPUs that have no machine code here compile the PTX of sm_80 when they first load it.
set(portable "-gencode=arch=compute_80,code=[sm_80,compute_80]")
if(ISB_BLACKWELL AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND portable -gencode=arch=compute_100,code=sm_100 -gencode=arch=compute_120,code=sm_120)
endif()
set(hopper "-gencode=arch=compute_90a,code=sm_90a")
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.c)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
file(GLOB_RECURSE hopper_kernels CONFIGURE_DEPENDS *hopper.cu)
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${portable};${hopper}")
set_source_files_properties(${hopper_kernels} PROPERTIES COMPILE_OPTIONS "${hopper}")

# The tests link these objects too.
add_library(isb_cuda OBJECT ${host_sources} ${kernels})
target_link_libraries(isb_cuda PUBLIC isb_base CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_options(isb_cuda INTERFACE -Wl,--exclude-libs,ALL)
set_target_properties(isb_cuda PROPERTIES CUDA_ARCHITECTURES OFF)

add_library(isobatch_cuda MODULE)
target_link_libraries(isobatch_cuda PRIVATE isb_cuda)
set_target_properties(isobatch_cuda PROPERTIES OUTPUT_NAME isobatch-cuda LINKER_LANGUAGE CUDA)
