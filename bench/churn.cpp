// churn ALLOCATOR SIZE LIVE THREADS (random | oldest)
//
// Each thread holds LIVE blocks with sizes from SIZE / 2 to SIZE, aligned to 64 bytes and never
// touched. The program first prints the library that serves them. Then, for each number on standard
// input, every thread replaces that many of its blocks, at random or oldest first, and the
// nanoseconds for one free and one allocation are printed.
#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "allocator/allocator.hpp"

namespace {

constexpr size_t kAlignment = 64;

template <typename Function>
Function* find(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  Dl_info found;
  if (address == nullptr || dladdr(address, &found) == 0) std::exit(1);
  return reinterpret_cast<Function*>(address);
}

// All three are called through pointers, so that none is favoured.

struct Ours {
  static constexpr const char* kSymbol = "allocator_allocate";
  decltype(allocator_allocate)* take = find<decltype(allocator_allocate)>(kSymbol);
  decltype(allocator_free)* give = find<decltype(allocator_free)>("allocator_free");
  allocator::Arena arena;

  void* allocate(size_t size) const {
    void* block = nullptr;
    take(arena.handle(), size, kAlignment, ALLOCATOR_STREAM_DEFAULT, &block);
    return block;
  }
  void free(void* block) const { give(arena.handle(), block, ALLOCATOR_STREAM_DEFAULT); }
};

struct Mimalloc {
  static constexpr const char* kSymbol = "mi_malloc_aligned";
  void* (*take)(size_t, size_t) = find<void*(size_t, size_t)>(kSymbol);
  void (*free)(void*) = find<void(void*)>("mi_free");

  void* allocate(size_t size) const { return take(size, kAlignment); }
};

struct Malloc {
  static constexpr const char* kSymbol = "memalign";
  void* (*take)(size_t, size_t) = find<void*(size_t, size_t)>(kSymbol);
  void (*free)(void*) = find<void(void*)>("free");

  void* allocate(size_t size) const { return take(kAlignment, size); }
};

/// Scales 32 random bits to a number below `bound`, without a division.
size_t below(uint32_t bits, size_t bound) { return bits * bound >> 32; }

struct Position {
  uint64_t state;
  size_t oldest;
};

template <typename Allocator>
Position replace_blocks(const Allocator& allocator, std::vector<void*>& blocks, size_t size,
                        bool at_random, Position position, size_t count) {
  auto [state, oldest] = position;
  for (size_t i = 0; i < count; ++i) {
    state = state * 6364136223846793005 + 1442695040888963407;
    if (++oldest == blocks.size()) oldest = 0;
    void*& block =
        blocks[at_random ? below(static_cast<uint32_t>(state >> 32), blocks.size()) : oldest];
    allocator.free(block);
    block = allocator.allocate(size - below(static_cast<uint32_t>(state >> 12), size / 2));
    if (block == nullptr) std::exit(1);
  }
  return {state, oldest};
}

template <typename Allocator>
void serve(size_t size, size_t live, unsigned thread_count, bool at_random) {
  const Allocator allocator;
  pthread_barrier_t barrier;
  pthread_barrier_init(&barrier, nullptr, thread_count + 1);
  size_t count = 0;
  std::vector<std::thread> threads;
  for (uint64_t i = 0; i < thread_count; ++i) {
    threads.emplace_back([&, position = Position{i, 0}]() mutable {
      std::vector<void*> blocks(live);
      for (void*& block : blocks) block = allocator.allocate(size * 3 / 4);
      for (size_t todo = 4 * live; todo != 0; todo = count) {
        position = replace_blocks(allocator, blocks, size, at_random, position, todo);
        pthread_barrier_wait(&barrier);  // The round is done.
        pthread_barrier_wait(&barrier);  // The next count has been read.
      }
    });
  }

  Dl_info library;
  dladdr(dlsym(RTLD_DEFAULT, Allocator::kSymbol), &library);
  pthread_barrier_wait(&barrier);
  std::printf("%s\n", library.dli_fname);
  while (std::fflush(stdout) == 0 && std::scanf("%zu", &count) == 1 && count != 0) {
    const auto start = std::chrono::steady_clock::now();
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    std::printf("%.2f\n", taken.count() / static_cast<double>(count));
  }
  count = 0;
  pthread_barrier_wait(&barrier);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  const std::string name = argv[1];
  const auto run = name == "allocator"  ? serve<Ours>
                   : name == "mimalloc" ? serve<Mimalloc>
                                        : serve<Malloc>;
  run(std::stoul(argv[2]), std::stoul(argv[3]), static_cast<unsigned>(std::stoul(argv[4])),
      std::string(argv[5]) == "random");
}
