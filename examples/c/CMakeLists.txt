cmake_minimum_required(VERSION 3.21)
project(examples LANGUAGES C)

find_package(rushlight 0.1 REQUIRED)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE rushlight::rushlight)

# The same program with the library inside it.
add_executable(classify_static classify.c)
target_link_libraries(classify_static PRIVATE rushlight::rushlight_static)

# These two use lazy arrays, and need no engine file.
foreach(program train ragged_lstm)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE rushlight::rushlight m)
endforeach()
