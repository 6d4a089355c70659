include(CMakePackageConfigHelpers)

# Every path is relative, so an installed tree can move.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# To make room for another run path, CMake pads a target's with empty entries, and to the loader
# those mean the working folder. So what is installed is linked with the run path that it keeps.
function(isb_keep_run_path target run_path)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "${run_path}"
                          BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()

add_executable(installed_command src/app/cli/main.c)
target_link_libraries(installed_command PRIVATE isb_app_cli)
set_target_properties(installed_command PROPERTIES OUTPUT_NAME isobatch
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/to-install)
isb_keep_run_path(installed_command "$ORIGIN/${bin_to_lib}")
isb_keep_run_path(isobatch_command "$ORIGIN")
isb_keep_run_path(isobatch "")

install(TARGETS isobatch EXPORT isobatch)
install(TARGETS installed_command)
if(TARGET isobatch_cuda)
    isb_keep_run_path(isobatch_cuda "")
    install(TARGETS isobatch_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
install(DIRECTORY include/isobatch TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/isobatch)
install(EXPORT isobatch NAMESPACE isobatch:: FILE isobatchConfig.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(isobatchConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/isobatchConfigVersion.cmake DESTINATION ${package_folder})

configure_file(cmake/isobatch.pc.in isobatch.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/isobatch.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
