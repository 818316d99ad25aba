# See docs/embedding.md for the ways to find allocator.
cmake_minimum_required(VERSION 3.18)
project(planned_graph LANGUAGES CXX)

find_package(allocator REQUIRED)
add_executable(planned_graph planned_graph.cpp)
target_compile_features(planned_graph PRIVATE cxx_std_17)
target_link_libraries(planned_graph PRIVATE allocator::allocator)
