#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "allocator/allocator.hpp"
#include "harness.hpp"
#include "patterns.hpp"
#include "vendor.hpp"

using allocator::Arena;
using namespace allocator::core;

namespace {

/// All threads share one table of blocks, so most blocks are freed by another thread.
class Stress {
 public:
  explicit Stress(uint64_t limit) : limit_(limit) {
    arena.set_limit(limit);
    allocator::check(allocator_arena_set_idle_delay(arena.handle(), 0.02));
  }

  void work(uint64_t seed, int steps) {
    std::mt19937_64 random(seed);
    for (int i = 0; i < steps; ++i) {
      Patterned block = make(random);
      Place& place = shelf_[random() % shelf_.size()];
      {
        const std::lock_guard<std::mutex> guard(place.mutex);
        std::swap(block, place.block);
      }
      if (random() % 8 == 0) grow(block, random);
      discard(block);
      if (random() % 4000 == 0) arena.trim();
      if (random() % 100 == 0) CHECK(arena.stats().peak_reserved_bytes <= limit_);
    }
  }

  Patterned make(std::mt19937_64& random) {
    const size_t size = random_size(random, random() % 6 ? 19 : 24);
    const bool zeroed = random() % 8 == 0;
    void* address;
    const auto allocate = zeroed ? allocator_allocate_zeroed : allocator_allocate;
    if (!succeeded(allocate(arena.handle(), size, 0, nullptr, &address))) return {};
    const Patterned block{as_address(address), size, random()};
    CHECK(!zeroed || block.is_zero());
    block.write();
    return block;
  }

  void discard(const Patterned& block) {
    CHECK(block.is_intact());
    allocator_free(arena.handle(), as_pointer(block.address), nullptr);
  }

  allocator_stats finish() {
    for (Place& place : shelf_) discard(place.block);
    arena.trim();
    const allocator_stats stats = arena.stats();
    CHECK(stats.live_bytes == 0 && stats.reserved_bytes == 0);
    CHECK(stats.allocations == stats.frees && stats.faults == 0);
    return stats;
  }

  Arena arena;

 private:
  struct Place {
    std::mutex mutex;
    Patterned block;
  };

  static bool succeeded(allocator_status status) {
    CHECK(status == ALLOCATOR_OK || status == ALLOCATOR_OUT_OF_MEMORY);
    return status == ALLOCATOR_OK;
  }

  void grow(Patterned& block, std::mt19937_64& random) {
    const size_t size = block.size + random() % (block.size + 1);
    void* address = as_pointer(block.address);
    if (!succeeded(allocator_reallocate(arena.handle(), size, 0, nullptr, &address))) return;
    block.address = as_address(address);
    CHECK(block.is_intact());
    block.size = size;
    block.write();
  }

  uint64_t limit_;
  std::array<Place, 400> shelf_;
};

template <typename Work>
void in_threads(unsigned count, Work work) {
  std::vector<std::thread> threads;
  for (unsigned i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

TEST(patterns_survive_cross_thread_frees_and_page_moves) {
  Stress stress(ALLOCATOR_NO_LIMIT);
  for (unsigned wave = 0; wave < 4; ++wave) {
    in_threads(8, [&](unsigned i) { stress.work(8 * wave + i, scaled(15000, 20)); });
  }
  allocator_device_info host{sizeof host, 0, 0, 0};
  allocator::check(allocator_device_describe(ALLOCATOR_CPU, &host));
  const allocator_stats stats = stress.finish();
  CHECK(stats.failures == 0 && (stats.moved_bytes > scaled(100, 20) * MiB || !host.page_moves));
}

TEST(threads_never_pass_the_limit) {
  Stress stress(40 * MiB);
  in_threads(8, [&](unsigned i) { stress.work(i, scaled(10000)); });
  CHECK(stress.finish().failures > 0);
}

TEST(children_forked_amid_busy_threads_can_use_the_arena) {
  Stress stress(ALLOCATOR_NO_LIMIT);
  std::atomic<bool> done{false};
  in_threads(4, [&](unsigned i) {
    for (uint64_t seed = i; i != 0 && !done; seed += 4) stress.work(seed, 200);
    std::mt19937_64 random(i);
    for (unsigned forks = 0; i == 0 && forks < scaled(40); ++forks) {
      const Patterned inherited = stress.make(random);
      const pid_t child = fork();
      if (child == 0) {
        alarm(60);
        for (int step = 0; step < 300; ++step) stress.discard(stress.make(random));
        stress.discard(inherited);
        stress.arena.trim();
        _exit(0);
      }
      int status = -1;
      CHECK(waitpid(child, &status, 0) == child && status == 0);
      stress.discard(inherited);
    }
    done = true;
  });
  stress.finish();
}

TEST(threads_share_an_arena_that_follows_stream_order) {
  const allocator_backend table = Vendor::table();
  allocator_device_kind kind;
  allocator::check(allocator_register_backend("vendor", &table, &kind));
  {
    const Arena arena(ALLOCATOR_DEVICE(kind, 0));
    arena.set_limit(6 * MiB);
    std::atomic<int> refusals{0};
    in_threads(4, [&](unsigned seed) {
      std::mt19937_64 random(seed);
      const auto stream = [&] { return as_pointer(random() % 4); };
      std::array<Patterned, 16> blocks;
      for (unsigned step = 0; step < scaled(5000); ++step) {
        Patterned& block = blocks[random() % blocks.size()];
        void* address = as_pointer(block.address);
        const size_t size = 1 + random_size(random, 21);
        if (allocator_reallocate(arena.handle(), size, 0, stream(), &address) != ALLOCATOR_OK) {
          CHECK(contains(allocator_last_error(), "cannot allocate"));
          ++refusals;
          continue;
        }
        block.address = as_address(address);
        CHECK(block.is_intact(size));
        block = {block.address, size, random()};
        block.write();
        const auto record = step % 2 ? allocator_record_stream : allocator_record_work;
        allocator::check(record(arena.handle(), address, stream()));
        // The arena lets go of its lock while this waits.
        allocator::check(allocator_order_after(arena.handle(), address, ALLOCATOR_STREAM_OWN,
                                               ALLOCATOR_STREAM_HOST));
        if (step % 200 == 0) arena.trim();
      }
      for (const Patterned& block : blocks) {
        CHECK(block.is_intact());
        allocator_free(arena.handle(), as_pointer(block.address), stream());
      }
    });
    const allocator_stats stats = arena.stats();
    CHECK(refusals > 0 && stats.failures == static_cast<uint64_t>(refusals));
    CHECK(stats.live_bytes == 0 && stats.faults == 0 && stats.peak_reserved_bytes <= 6 * MiB);
  }
  CHECK(Vendor::regions == 0 && Vendor::events == 0);
}

TEST(trim_and_exhaustion_drain_the_cache_of_a_sleeping_thread) {
  for (const bool by_trim : {true, false}) {
    const Arena arena;
    arena.set_limit(4 * MiB);
    std::promise<void> cached, wake;
    std::thread sleeper([&] {
      // The first large block of a kind is not cached.
      for (size_t size = 64; size <= 512 * KiB; size *= 2) {
        for (int i = 0; i < 2; ++i) arena.allocate(size);
      }
      cached.set_value();
      wake.get_future().wait();
    });
    cached.get_future().wait();
    CHECK(arena.stats().live_bytes == 0 && arena.stats().reserved_bytes >= MiB);
    if (by_trim) CHECK(arena.trim() >= MiB && arena.stats().reserved_bytes == 0);
    CHECK(arena.allocate(4 * MiB).size() == 4 * MiB);
    wake.set_value();
    sleeper.join();
  }
}

TEST(a_thread_that_ends_returns_its_cache) {
  const Arena arena;
  void* cached = nullptr;
  std::thread([&] { cached = arena.allocate(100 * KiB).data(); }).join();
  CHECK(arena.allocate(100 * KiB).data() == cached);
}

TEST(arenas_end_while_other_threads_still_free_their_blocks) {
  for (int round = 0; round < 300; ++round) {
    allocator_arena* arena;
    allocator::check(allocator_arena_create(ALLOCATOR_CPU, nullptr, &arena));
    std::array<std::array<void*, 50>, 3> blocks;
    for (auto& own : blocks) {
      for (void*& block : own) allocator::check(allocator_allocate(arena, 999, 0, nullptr, &block));
    }
    in_threads(4, [&](unsigned i) {
      if (i == 3) return allocator_arena_release(arena);
      for (void* block : blocks[i]) {
        *static_cast<char*>(block) = 1;
        allocator_free(arena, block, nullptr);
      }
    });
    unsigned char resident;
    CHECK(mincore(as_pointer(align_down(as_address(blocks[0][0]), 64 * KiB)), 1, &resident) != 0);
  }
}
