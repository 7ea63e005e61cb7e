# The rushlight executable. It holds the library, so it runs wherever it is copied to.
file(GLOB command_sources CONFIGURE_DEPENDS *.c)
list(FILTER command_sources EXCLUDE REGEX "/main\\.c$")

# All but main, so that tests can link it too.
add_library(rush_command STATIC ${command_sources})
target_include_directories(rush_command INTERFACE .)
target_link_libraries(rush_command PUBLIC rush_archive)

add_executable(rushlight_cli main.c)
set_target_properties(rushlight_cli PROPERTIES OUTPUT_NAME rushlight)
target_link_libraries(rushlight_cli PRIVATE rush_command)

if(SKBUILD)
  install(TARGETS rushlight_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS rushlight_cli COMPONENT command)
endif()
