# Each test_*.c is a cmocka program; the other files here are helpers that they share.
find_library(CMOCKA cmocka REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
file(GLOB helpers CONFIGURE_DEPENDS *.c)
list(FILTER helpers EXCLUDE REGEX "/test_[^/]*$")

add_library(test_helpers STATIC ${helpers})
target_link_libraries(test_helpers PUBLIC rush_archive ${CMOCKA})

foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_helpers)
  add_test(NAME ${name} COMMAND ${name})
  # LeakSanitizer can misjudge the bounds of a loaded library's thread-local data, and then crashes.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=intercept_tls_get_addr=0)
endforeach()

target_compile_definitions(test_version1 PRIVATE DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(test_npy PRIVATE rush_command)
