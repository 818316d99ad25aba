file(GLOB tests CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${tests})
target_link_libraries(native_tests PRIVATE allocator_objects)
