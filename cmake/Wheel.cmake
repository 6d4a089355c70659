# The component "python" is what the wheel carries. A wheel can hold no link, so the library goes in
# under its soname alone.
set(in_wheel DESTINATION isobatch/_native COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS isobatch_command RUNTIME ${in_wheel})
install(PROGRAMS $<TARGET_FILE:isobatch> RENAME $<TARGET_SONAME_FILE_NAME:isobatch> ${in_wheel})
if(TARGET isobatch_cuda)
    install(TARGETS isobatch_cuda LIBRARY ${in_wheel})
endif()
