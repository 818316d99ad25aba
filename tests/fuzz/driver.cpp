// Lets libFuzzer steer code that g++ has compiled. libFuzzer refuses the only instrumentation that
// g++ has, a call in each basic block, so the linker sends those calls here to count edges.
#include <cstddef>
#include <cstdint>

namespace {

constexpr unsigned kEdgeBits = 16;
[[gnu::section("__libfuzzer_extra_counters"), gnu::used]] uint8_t edges[1 << kEdgeBits];

/// Only the fuzzer's thread counts edges, since the purge thread's work depends on the clock.
thread_local bool is_counted = false;
thread_local uint32_t previous = 0;

}  // namespace

extern "C" {

int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*test)(const uint8_t*, size_t));
int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

void __wrap___sanitizer_cov_trace_pc() {
  if (!is_counted) return;
  // The address is taken relative to the program, so that its load address does not matter.
  const uint64_t place =
      reinterpret_cast<uintptr_t>(__builtin_return_address(0)) - reinterpret_cast<uintptr_t>(edges);
  const auto block = static_cast<uint32_t>(place * 0x9e3779b97f4a7c15 >> (64 - kEdgeBits));
  ++edges[block ^ previous];
  previous = block >> 1;
}
}

int main(int argc, char** argv) {
  is_counted = true;
  return LLVMFuzzerRunDriver(&argc, &argv, [](const uint8_t* data, size_t size) {
    previous = 0;
    return LLVMFuzzerTestOneInput(data, size);
  });
}
