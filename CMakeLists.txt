# Builds the core without Python, for C and C++ projects and for the native tests.
cmake_minimum_required(VERSION 3.18)

file(STRINGS include/allocator/allocator.h version_line REGEX "define ALLOCATOR_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(allocator VERSION ${version} LANGUAGES CXX)

option(ALLOCATOR_BUILD_TESTS "Build the native tests, with warnings as errors" OFF)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/(kernels|simulator)/[^/]*$")
add_library(allocator_objects OBJECT ${sources})
target_include_directories(allocator_objects PUBLIC include src)
target_compile_features(allocator_objects PUBLIC cxx_std_17)
# Even in a project that names no build type: nobody wants an unoptimised allocator.
target_compile_options(allocator_objects PRIVATE $<$<CONFIG:>:-O2>)
target_link_libraries(allocator_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(allocator_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

add_library(allocator SHARED $<TARGET_OBJECTS:allocator_objects>)
add_library(allocator::allocator ALIAS allocator)
target_include_directories(allocator PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(allocator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(allocator PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/abi/exports.map LINKER:-z,nodelete)

# Built only when a target asks for it.
file(GLOB simulator_sources CONFIGURE_DEPENDS src/simulator/*.cpp)
add_library(allocator_simulator SHARED EXCLUDE_FROM_ALL ${simulator_sources})
target_include_directories(allocator_simulator PRIVATE src)
target_compile_features(allocator_simulator PRIVATE cxx_std_17)
target_link_libraries(allocator_simulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(allocator_simulator PRIVATE LINKER:-Bsymbolic
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/simulator/exports.map LINKER:-z,nodelete)
set_target_properties(allocator_simulator PROPERTIES CXX_VISIBILITY_PRESET hidden)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/allocator)
write_basic_package_version_file(allocatorConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS allocator EXPORT allocatorConfig)
install(EXPORT allocatorConfig NAMESPACE allocator:: DESTINATION ${config_dir})
install(FILES ${PROJECT_BINARY_DIR}/allocatorConfigVersion.cmake DESTINATION ${config_dir})
install(DIRECTORY include/ TYPE INCLUDE)

if(ALLOCATOR_BUILD_TESTS)
  target_compile_options(allocator_objects PUBLIC -Wall -Wextra -Wpedantic -Werror)
  add_subdirectory(tests/native)
endif()
