# Each test_*.c is a cmocka program; the other files here are helpers that they share.
find_library(CMOCKA cmocka REQUIRED)
find_path(CMOCKA_HEADERS cmocka.h REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
file(GLOB helpers CONFIGURE_DEPENDS *.c)
list(FILTER helpers EXCLUDE REGEX "/test_[^/]*$")

add_library(test_helpers STATIC ${helpers})
target_link_libraries(test_helpers PUBLIC rush_archive ${CMOCKA})
target_include_directories(test_helpers SYSTEM PUBLIC ${CMOCKA_HEADERS})

# The tests that visit every instruction set have the label "kernels", and this target builds them.
add_custom_target(kernel_tests)

foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_helpers)
  add_test(NAME ${name} COMMAND ${name})
  # LeakSanitizer can misjudge the bounds of a loaded library's thread-local data, and then crashes.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ASAN_OPTIONS=intercept_tls_get_addr=0)
  file(STRINGS ${source} visits REGEX "FOR_(EACH_BACKEND|BACKENDS)|check_(kernel|graph|dense)\\(")
  if(visits)
    set_tests_properties(${name} PROPERTIES LABELS kernels)
    add_dependencies(kernel_tests ${name})
  endif()
endforeach()

target_compile_definitions(test_version1 PRIVATE DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_link_libraries(test_npy PRIVATE rush_command)
