# The CUDA back end with some of its calls wrapped, as tests/NAME/libisobatch-cuda.so.
function(isb_wrap_cuda name)
    add_library(${name} MODULE support/${name}.c)
    target_link_libraries(${name} PRIVATE isb_cuda)
    list(TRANSFORM ARGN PREPEND -Wl,--wrap= OUTPUT_VARIABLE wrappers)
    target_link_options(${name} PRIVATE ${wrappers})
    set_target_properties(${name} PROPERTIES OUTPUT_NAME isobatch-cuda LINKER_LANGUAGE CUDA
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name})
endfunction()

# CUDA 12's headers rename this one.
set(get_properties cudaGetDeviceProperties cudaGetDeviceProperties_v2)
isb_wrap_cuda(failing_gpu ${get_properties} cudaGetDeviceCount cudaDriverGetVersion
              isb_load_first_kernel dlopen dlsym)
isb_wrap_cuda(lesser_gpu ${get_properties} cudaDeviceGetAttribute cudaMemPoolCreate
              cudaFuncSetAttribute)

# The tests that hold a GPU's digests, and two that reach other attention kernels with fewer
# multiprocessors, run as other GPUs would run them. Only with a GPU: ctest -C gpu -L other_gpus.
function(isb_test_as gpu)
    foreach(program same_schedules same_ops_digests same_views same_windows)
        add_test(NAME ${program}_${gpu} COMMAND ${program} CONFIGURATIONS gpu)
        set_tests_properties(${program}_${gpu} PROPERTIES LABELS other_gpus
            ENVIRONMENT "ISOBATCH_TEST_DEVICE=cuda;${ARGN}"
            ENVIRONMENT_MODIFICATION
                "LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/lesser_gpu")
    endforeach()
endfunction()

isb_test_as(sm_80 CUDA_FORCE_PTX_JIT=1)
isb_test_as(sm_89 CUDA_FORCE_PTX_JIT=1 LESSER_GPU_MULTIPROCESSORS=58 LESSER_GPU_SHARED_KB=99)
isb_test_as(virtual LESSER_GPU_MULTIPROCESSORS=16 LESSER_GPU_NO_POOLS=1)
isb_test_as(odd LESSER_GPU_MULTIPROCESSORS=113)

# The limits must take hold, or the tests above show nothing.
isb_test_as(tiny LESSER_GPU_SHARED_KB=16)
set_tests_properties(same_schedules_tiny same_ops_digests_tiny PROPERTIES
                     PASS_REGULAR_EXPRESSION "invalid argument")
