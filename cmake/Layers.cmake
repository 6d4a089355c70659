# Each layer is a static library, isb_<name>, that names the layers below it. Without SOURCES it has
# every C file in and under its folder. Tests link the layers they need. The shared library holds
# them all and exports only the public header.
add_custom_target(check_layers COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src
                  -P ${CMAKE_CURRENT_LIST_DIR}/CheckLayers.cmake VERBATIM)

function(isb_add_layer name)
    cmake_parse_arguments(layer "" "" "SOURCES;USES" ${ARGN})
    if(NOT layer_SOURCES)
        file(GLOB_RECURSE layer_SOURCES CONFIGURE_DEPENDS *.c)
    endif()
    add_library(isb_${name} STATIC ${layer_SOURCES})
    target_include_directories(isb_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include
                                                  ${PROJECT_SOURCE_DIR}/src)
    target_link_libraries(isb_${name} PUBLIC ${layer_USES})
    set_property(GLOBAL APPEND PROPERTY isb_layers isb_${name})
endfunction()

function(isb_add_public_library)
    get_property(layers GLOBAL PROPERTY isb_layers)
    add_library(isobatch SHARED)
    add_dependencies(isobatch check_layers)
    foreach(layer ${layers})
        target_sources(isobatch PRIVATE $<TARGET_OBJECTS:${layer}>)
    endforeach()
    target_link_libraries(isobatch PRIVATE ${layers})
    target_include_directories(isobatch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
    set_target_properties(isobatch PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endfunction()
