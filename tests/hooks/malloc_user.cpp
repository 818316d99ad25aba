// A library that knows nothing of us, and uses malloc's relatives as other libraries do.
#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "../native/harness.hpp"

namespace {

constexpr size_t kLarge = 300'000;

/// The loader allocates this for each thread, and frees it while it holds a lock of its own.
thread_local char large_storage[kLarge];

struct alignas(4096) Aligned {
  char bytes[kLarge];
};

bool holds(const void* block, size_t size, unsigned char byte) {
  const auto* bytes = static_cast<const unsigned char*>(block);
  return size == 0 || (bytes[0] == byte && bytes[size / 2] == byte && bytes[size - 1] == byte);
}

/// Allocates, resizes and frees blocks on both sides of the size from which they are served.
void churn(unsigned seed) {
  std::mt19937 random(seed);
  large_storage[seed] = 1;
  struct {
    void* block = nullptr;
    size_t size = 0;
  } slots[16];
  for (int step = 0; step < 1500; ++step) {
    const unsigned char index = random() % 16;
    auto& [block, size] = slots[index];
    const size_t new_size = 1 + random() % (size_t{1} << (10 + random() % 13));
    CHECK(holds(block, size, index));
    if (random() % 2) {
      block = realloc(block, new_size);
      CHECK(holds(block, std::min(size, new_size), index));
    } else {
      errno = EDOM;
      free(block);
      CHECK(errno == EDOM);
      block = calloc(new_size, 1);
      CHECK(holds(block, new_size, 0));
    }
    size = malloc_usable_size(block);
    CHECK(size >= new_size);
    std::memset(block, index, size);
  }
  for (auto& slot : slots) free(slot.block);
}

}  // namespace

extern "C" {

/// Calls `is_ours` on a block from each function, and returns how many it accepted.
int count_served(int (*is_ours)(void*)) {
  void* aligned = nullptr;
  CHECK(posix_memalign(&aligned, 1 << 16, kLarge) == 0);
  CHECK(reinterpret_cast<uintptr_t>(aligned) % (1 << 16) == 0);
  int count = 0;
  for (void* block : {malloc(kLarge), calloc(kLarge, 1), realloc(nullptr, kLarge),
                      realloc(malloc(100), kLarge), reallocarray(nullptr, kLarge, 2), aligned,
                      aligned_alloc(4096, 1 << 20), memalign(256, kLarge)}) {
    count += is_ours(block);
    free(block);
  }
  std::vector<char> vector(kLarge);
  std::vector<Aligned> aligned_vector(1);
  return count + is_ours(vector.data()) + is_ours(aligned_vector.data());
}

void check_edges() {
  volatile size_t huge = SIZE_MAX / 2 - 5;
  void* block = nullptr;
  CHECK(posix_memalign(&block, 100, kLarge) == EINVAL &&
        posix_memalign(&block, 0, kLarge) == EINVAL);
  CHECK(posix_memalign(&block, 64, huge) == ENOMEM && block == nullptr);
  CHECK(posix_memalign(&block, 8 << 20, kLarge) == 0);
  CHECK(reinterpret_cast<uintptr_t>(block) % (8 << 20) == 0);
  free(block);
  errno = 0;
  CHECK(malloc(huge) == nullptr && errno == ENOMEM && calloc(huge, 4) == nullptr);
  block = std::memset(malloc(kLarge), 7, kLarge);
  CHECK(realloc(block, huge) == nullptr && reallocarray(block, huge, 4) == nullptr);
  CHECK(holds(block, kLarge, 7));
  free(block);
}

/// Threads come and go while this one forks, with fork handlers that allocate.
void churn_and_fork() {
  const auto allocate = [] {
    void* volatile block = malloc(5 << 20);
    free(block);
  };
  pthread_atfork(allocate, allocate, allocate);
  for (unsigned round = 0; round < 4; ++round) {
    std::vector<std::thread> threads;
    for (unsigned i = 0; i < 3; ++i) threads.emplace_back(churn, 3 * round + i);
    const pid_t child = fork();
    if (child == 0) {
      churn(99);
      _exit(0);
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    for (std::thread& thread : threads) thread.join();
  }
}

void release(void* block) { free(block); }
}
