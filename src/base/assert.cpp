#include "base/assert.hpp"

#include <cstdio>
#include <cstdlib>

namespace allocator::core {

void fail_assertion(const char* condition, const char* file, int line) noexcept {
  std::fprintf(stderr, "allocator: %s:%d: assertion failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace allocator::core
