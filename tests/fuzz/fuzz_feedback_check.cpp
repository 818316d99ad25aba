// This target checks that coverage feedback reaches the fuzzer. It fails on one input in 2^64,
// which only feedback can find, a byte at a time.
#include <cstddef>
#include <cstdint>

#include "harness.hpp"

namespace {

template <size_t depth>
[[gnu::noinline]] void match_from(const uint8_t* data, size_t size) {
  if constexpr (depth == 8) {
    CHECK(!"the failing input was found");
  } else if (size > depth && data[depth] == "feedback"[depth]) {
    match_from<depth + 1>(data, size);
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  match_from<0>(data, size);
  return 0;
}
