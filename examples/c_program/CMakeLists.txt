# cmake -S examples/c_program -B build/c_program && cmake --build build/c_program
cmake_minimum_required(VERSION 3.18)
project(c_program LANGUAGES C)

# An installed copy if there is one: see docs/embedding.md. Otherwise it is built from its sources.
find_package(allocator QUIET)
if(NOT allocator_FOUND)
  include(FetchContent)
  FetchContent_Declare(allocator SOURCE_DIR ${CMAKE_CURRENT_LIST_DIR}/../..)
  FetchContent_MakeAvailable(allocator)
endif()

add_executable(primes primes.c)
target_link_libraries(primes PRIVATE allocator::allocator)
