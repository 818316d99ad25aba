foreach(program stress soak)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE allocator_objects)
endforeach()
