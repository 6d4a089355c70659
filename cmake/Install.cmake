include(CMakePackageConfigHelpers)

# Every path is relative, so an installed tree can move.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set_target_properties(isobatch_command PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

install(TARGETS isobatch EXPORT isobatch)
install(TARGETS isobatch_command)
if(TARGET isobatch_cuda)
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
