// soak SEED PHASES SECONDS: keeps about the same bytes live in an arena with default options, while
// the sizes that make them up keep changing. It never trims. Prints a CSV row after each phase.
#include <malloc.h>

#include <chrono>
#include <cinttypes>
#include <numeric>
#include <thread>
#include <vector>

#include "../native/patterns.hpp"
#include "allocator/allocator.hpp"
#include "process.hpp"

using namespace allocator::core;

namespace {

constexpr size_t kThreads = 4;
constexpr size_t kShareBytes = 48 * MiB;
constexpr size_t kShareBlocks = 40'000;
constexpr int kBursts = 10;
/// Each cycle visits every octave of sizes from 64 B to 8 MiB, in an order of its own.
constexpr int kOctaves = 17;

/// One thread's blocks. Each phase has new threads, so most blocks outlive their maker.
class Share {
 public:
  Share(allocator_arena* arena, uint64_t seed) : arena_(arena), random_(seed) {
    blocks_.reserve(kShareBlocks);
  }

  /// Victims are chosen at random, so a few blocks of every past phase are still there.
  void replace_some(size_t least) {
    const size_t count = std::min(kShareBlocks, kShareBytes / least) / 3 + 1;
    for (size_t i = 0; i < count; ++i) {
      const size_t size = least + random_() % least;
      Patterned block = random_() % 8 == 0 && !blocks_.empty() ? remove_one() : Patterned{};
      while (live_ + size > kShareBytes || blocks_.size() == kShareBlocks) free_one();
      void* address = as_pointer(block.address);
      allocator::check(allocator_reallocate(arena_, size, 0, nullptr, &address));
      block.address = as_address(address);
      CHECK(block.is_intact(size));
      block = {block.address, size, random_()};
      for (size_t at = 0; at < size; at += 4 * KiB) static_cast<char*>(address)[at] = 1;
      block.write();
      blocks_.push_back(block);
      live_ += size;
    }
  }

  void clear() {
    while (!blocks_.empty()) free_one();
  }

 private:
  Patterned remove_one() {
    std::swap(blocks_[random_() % blocks_.size()], blocks_.back());
    const Patterned block = blocks_.back();
    blocks_.pop_back();
    live_ -= block.size;
    CHECK(block.is_intact());
    return block;
  }

  void free_one() { allocator_free(arena_, as_pointer(remove_one().address), nullptr); }

  allocator_arena* arena_;
  std::mt19937_64 random_;
  std::vector<Patterned> blocks_;
  size_t live_ = 0;
};

/// The arena's tables come from malloc, which nothing else here goes on using.
size_t malloc_bytes() {
  const struct mallinfo2 info = mallinfo2();
  return info.uordblks + info.hblkhd;
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc == 4);
  std::mt19937_64 random(std::stoull(argv[1]));
  const int phases = std::stoi(argv[2]);
  const std::chrono::duration<double> period(std::stod(argv[3]) / phases / kBursts);

  const allocator::Arena arena;
  std::vector<Share> shares;
  for (size_t i = 0; i < kThreads; ++i) shares.emplace_back(arena.handle(), random());
  std::vector<int> octaves(kOctaves);
  std::iota(octaves.begin(), octaves.end(), 6);
  const size_t own_bytes = malloc_bytes();
  const auto start = std::chrono::steady_clock::now();

  std::puts("allocations,live,reserved,rss,metadata,mappings,addresses");
  for (int phase = 0; phase < phases; ++phase) {
    if (phase % kOctaves == 0) std::shuffle(octaves.begin(), octaves.end(), random);
    const size_t octave = size_t{1} << octaves[phase % kOctaves];
    const size_t least = octave * 3 / 4 + random() % (octave / 2);
    std::vector<std::thread> threads;
    for (Share& share : shares) {
      threads.emplace_back([&] {
        for (int burst = 1; burst <= kBursts; ++burst) {
          share.replace_some(least);
          std::this_thread::sleep_until(start + (phase * kBursts + burst) * period);
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    const allocator_stats stats = arena.stats();
    std::printf("%" PRIu64 ",%" PRIu64 ",%" PRIu64 ",%zu,%zu,%zu,%zu\n", stats.allocations,
                stats.live_bytes, stats.reserved_bytes, proc_bytes("/proc/self/status", "VmRSS:"),
                malloc_bytes() - own_bytes, count_mappings(),
                proc_bytes("/proc/self/status", "VmSize:"));
    std::fflush(stdout);
  }
  for (Share& share : shares) share.clear();
  allocator::check(allocator_arena_check(arena.handle(), 1));
}
