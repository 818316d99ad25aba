// Fails on one input in 2^64, which only coverage feedback can find, a byte at a time.
#include <cstddef>
#include <cstdint>

#include "harness.hpp"

namespace {

template <size_t depth>
[[gnu::noinline]] void enter(const uint8_t* data, size_t size) {
  if constexpr (depth == 8) {
    CHECK(!"the maze was solved");
  } else if (size > depth && data[depth] == "feedback"[depth]) {
    enter<depth + 1>(data, size);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  enter<0>(data, size);
  return 0;
}
