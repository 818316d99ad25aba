# find_package(allocator) for the library inside the Python package.
# Configure with -Dallocator_DIR="$(python -c 'import allocator; print(allocator.get_cmake_dir())')".
if(NOT TARGET allocator::allocator)
  get_filename_component(_allocator_package "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)
  set(_allocator_include "${_allocator_package}/include")
  if(NOT EXISTS "${_allocator_include}")  # an editable install
    get_filename_component(_allocator_include "${_allocator_package}/../include" REALPATH)
  endif()

  add_library(allocator::allocator SHARED IMPORTED)
  set_target_properties(allocator::allocator PROPERTIES
    IMPORTED_LOCATION "${_allocator_package}/lib/liballocator.so"
    IMPORTED_SONAME liballocator.so
    INTERFACE_INCLUDE_DIRECTORIES "${_allocator_include}")
  unset(_allocator_include)
  unset(_allocator_package)
endif()
