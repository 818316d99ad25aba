// Random work on four streams, from four threads, on two GPUs. The simulator's kernels write a
// pattern and check it, and it reports any hazard.

#include <algorithm>
#include <atomic>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "../native/harness.hpp"
#include "allocator/allocator.hpp"

namespace {

using Kernel = int(int vendor, int device, void* stream, uintptr_t address, size_t size, int byte);

struct Block {
  allocator::Buffer buffer;
  int arena = 0;
  allocator_stream stream = nullptr;
  int byte = 0;
};

struct Slot {
  std::mutex mutex;
  Block block;
};

}  // namespace

/// `handles` are each GPU's device and then pinned one, and `streams` two for each GPU. Returns how
/// many requests were refused.
extern "C" long stress(Kernel* fill, Kernel* expect, int vendor, allocator_arena** handles,
                       allocator_stream* streams, long operations) {
  std::vector<allocator::Arena> arenas;
  for (int i = 0; i < 4; ++i) arenas.push_back(allocator::Arena::share(handles[i]));
  std::vector<Slot> slots(48);
  std::atomic<long> refused{0};

  // Both ends are checked, since any overlap of two blocks includes an end of one of them.
  const auto run = [&](Kernel* kernel, const Block& block, allocator_stream stream) {
    const auto address = reinterpret_cast<uintptr_t>(block.buffer.data());
    const size_t size = block.buffer.size(), edge = std::min<size_t>(size, 256);
    for (const uintptr_t at : {address, address + size - edge}) {
      CHECK(kernel(vendor, block.arena / 2, stream, at, edge, block.byte) == 0);
    }
  };

  const auto step = [&](std::mt19937_64& random) {
    Slot& slot = slots[random() % slots.size()];
    const std::lock_guard<std::mutex> guard(slot.mutex);
    Block& block = slot.block;
    const unsigned action = random() % 1000;
    if (action == 0) {
      arenas[random() % 4].trim();
    } else if (block.buffer.size() == 0) {
      block.arena = static_cast<int>(random() % 2 * 2 + (random() % 4 == 0));
      block.stream = streams[block.arena / 2 * 2 + random() % 2];
      block.byte = static_cast<int>(random() % 256);
      const size_t size = 1 + random() % (size_t{1} << random() % 24);
      block.buffer = arenas[block.arena].allocate(size, 0, block.stream);
      run(fill, block, block.stream);
    } else if (action < 250) {
      allocator_arena* arena = arenas[block.arena].handle();
      const allocator_stream other = streams[block.arena / 2 * 2 + random() % 2];
      const allocator_stream own = random() % 8 ? block.stream : ALLOCATOR_STREAM_OWN;
      allocator::check(allocator_order_after(arena, block.buffer.data(), own, other));
      run(expect, block, other);
      const auto record = action % 2 ? allocator_record_stream : allocator_record_work;
      allocator::check(record(arena, block.buffer.data(), other));
    } else {
      run(expect, block, block.stream);
      block.buffer = {};
    }
  };

  std::vector<std::thread> threads;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937_64 random(seed);
      for (long i = 0; i < operations / 4; ++i) {
        try {
          step(random);
        } catch (const allocator::OutOfMemory&) {
          ++refused;
        }
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return refused;
}
