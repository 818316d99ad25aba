// Under AddressSanitizer, exactly the bytes that were asked for can be touched.
#ifdef __SANITIZE_ADDRESS__

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <random>
#include <vector>

#include "allocator/allocator.hpp"
#include "base/size.hpp"
#include "harness.hpp"

using allocator::Arena;
using allocator::Buffer;
using allocator::core::MiB;

namespace {

bool is_poisoned(const void* block, size_t offset) {
  return __asan_address_is_poisoned(static_cast<const char*>(block) + offset) != 0;
}

bool is_poisoned_throughout(const void* block, size_t size) {
  for (size_t offset = 0; offset < size; offset += 1 + offset / 16) {
    if (!is_poisoned(block, offset)) return false;
  }
  return is_poisoned(block, size - 1);
}

void check_bounds(const Buffer& buffer, bool has_guard) {
  CHECK(__asan_region_is_poisoned(buffer.data(), buffer.size()) == nullptr);
  // Another block may start at the next multiple of 64.
  if (has_guard || buffer.size() % 64 != 0) CHECK(is_poisoned(buffer.data(), buffer.size()));
}

void churn(bool debug) {
  allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
  options.debug = debug;
  const Arena arena(ALLOCATOR_CPU, options);
  std::mt19937_64 random(1);
  const auto any_size = [&] { return 1 + random() % (size_t{8} << random() % 21); };
  std::vector<Buffer> buffers(24);
  for (int step = 0; step < 1500; ++step) {
    Buffer& buffer = buffers[random() % buffers.size()];
    if (buffer.data() == nullptr) {
      buffer = step % 2 ? arena.allocate(any_size()) : arena.allocate_zeroed(any_size());
    } else if (step % 3 == 0) {
      buffer.resize(any_size());
    } else {
      const void* block = buffer.data();
      const size_t size = buffer.size();
      buffer = Buffer();
      CHECK(is_poisoned_throughout(block, size));
      if (step % 100 == 1) arena.trim();
      continue;
    }
    check_bounds(buffer, debug);
  }
  allocator::check(allocator_arena_check(arena.handle(), /*leaks=*/0));
  for (const Buffer& buffer : buffers) {
    if (buffer.data() != nullptr) check_bounds(buffer, debug);
  }
}

}  // namespace

TEST(only_live_bytes_can_be_touched) { churn(false); }

TEST(a_debug_arena_poisons_its_guards_and_held_blocks) { churn(true); }

TEST(memory_that_was_never_a_block_is_poisoned) {
  for (const size_t size : {size_t{64}, size_t{65536}, 2 * MiB, 6 * MiB}) {
    const Buffer only = Arena().allocate(size);
    check_bounds(only, /*has_guard=*/true);
  }
}

TEST(a_block_that_moves_leaves_poison_behind) {
  const Arena arena;
  Buffer block = arena.allocate(9 * MiB + 5);
  const Buffer in_the_way = arena.allocate(5 * MiB);
  const void* before = block.data();
  block.resize(30 * MiB + 3);
  CHECK(block.data() != before && is_poisoned_throughout(before, 9 * MiB + 5));
  check_bounds(block, /*has_guard=*/true);
}

TEST(addresses_go_back_to_the_system_unpoisoned) {
  void* block = Arena().allocate(8 * MiB).data();
  CHECK(msync(block, 1, MS_ASYNC) != 0);  // The block is no longer mapped.
  CHECK(__asan_region_is_poisoned(block, 8 * MiB + 65536) == nullptr);
}

#endif
