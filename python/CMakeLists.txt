# The one extension module. It uses the stable ABI, so one wheel serves Python 3.11 and later.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB extension_sources CONFIGURE_DEPENDS extension/*.c)
Python_add_library(_native MODULE ${extension_sources})
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(_native PRIVATE rush_archive)
set_target_properties(_native PROPERTIES SUFFIX .abi3.so)

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION rushlight)
else()
  set_target_properties(_native PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/rushlight)
endif()
