# The core under ASan and UBSan, with libFuzzer. LIBFUZZER is the archive from atheris's wheel.
cmake_minimum_required(VERSION 3.18)
project(fuzzers LANGUAGES CXX)

set(ALLOCATOR_SANITIZE address,undefined CACHE STRING "")
add_compile_options(-g1 -D_GLIBCXX_ASSERTIONS)
add_link_options(LINKER:--wrap=__sanitizer_cov_trace_pc)
add_subdirectory(../.. core EXCLUDE_FROM_ALL)

# The models give no feedback, so an input is kept only for what it reaches in the core.
target_compile_options(allocator_objects PRIVATE -O1 -fsanitize-coverage=trace-pc)
set_target_properties(allocator_objects PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(fuzz_feedback_check.cpp PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-pc)

add_library(driver OBJECT driver.cpp)
target_compile_options(driver PRIVATE -O2)
foreach(name arenas devices feedback_check plans)
  add_executable(fuzz_${name} fuzz_${name}.cpp)
  target_include_directories(fuzz_${name} PRIVATE ../native)
  target_compile_options(fuzz_${name} PRIVATE -O1 -Wall -Wextra -Werror)
  target_link_libraries(fuzz_${name} PRIVATE driver allocator_objects ${LIBFUZZER})
endforeach()
