// A thread that copies this process's figures into a mapped file. It never needs the GIL.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>

#include "_usage/_resident.hpp"
#include "hooks/hooks.h"

namespace usage {

constexpr uint32_t kMostClients = 32;

/// Each process numbers its clients as it meets them, so a record has to name them.
struct Client {
  char name[64];
  allocator_private_usage usage;
};

struct Record {
  allocator_stats stats;
  Client clients[kMostClients];
  uint64_t limit;
  uint64_t peak_rss;
  /// The largest RSS at which the arena's part was measured, and that part.
  uint64_t sampled_rss, sampled_arena_rss;
};

/// The caller makes one call at a time, except to request_sample() and has_answered().
class Sampler {
 public:
  /// Starts to write to `file`, which has the size of a Record. Returns 0, or an errno.
  int start(allocator_arena* arena, int file) noexcept {
    void* mapping = mmap(nullptr, sizeof(Record), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED) return errno;
    arena_ = arena;
    record_ = static_cast<Record*>(mapping);
    sample(true);
    return resume();
  }

  void pause() noexcept {
    if (!is_running_) return;
    {
      const std::lock_guard<std::mutex> guard(mutex_);
      is_running_ = false;
    }
    stopped_.notify_one();
    pthread_join(thread_, nullptr);
  }

  /// Returns 0, or an errno.
  int resume() noexcept {
    if (is_running_ || record_ == nullptr) return 0;
    // The thread inherits this mask, and so takes none of the program's signals.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    is_running_ = true;
    const int error = pthread_create(&thread_, nullptr, run, this);
    if (error != 0) is_running_ = false;
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return error;
  }

  /// Takes a last sample.
  void stop() noexcept {
    pause();
    if (record_ != nullptr) sample(true);
    unmap();
  }

  /// A forked child has its parent's record, but not the thread, which may have held the mutex.
  void reset_after_fork() noexcept {
    unmap();
    new (this) Sampler;
  }

  /// These two are safe in a signal handler.
  void request_sample() noexcept { is_requested_ = true; }
  bool has_answered() const noexcept { return !is_requested_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{20};

  static void* run(void* context) noexcept {
    Sampler& self = *static_cast<Sampler*>(context);
    pthread_setname_np(pthread_self(), "allocator-stats");
    std::unique_lock<std::mutex> lock(self.mutex_);
    while (!self.stopped_.wait_for(lock, kInterval, [&] { return !self.is_running_; })) {
      const bool is_requested = self.is_requested_;
      self.sample(is_requested);
      if (is_requested) self.is_requested_ = false;
    }
    return nullptr;
  }

  void sample(bool is_urgent) noexcept {
    Record& record = *record_;
    allocator_stats stats{};
    stats.struct_size = sizeof stats;
    if (allocator_arena_stats(arena_, &stats) != ALLOCATOR_OK) return;
    record.stats = stats;
    for (uint32_t i = 1; i < kMostClients; ++i) {
      const char* name = allocator_private_client_name(i);
      if (name == nullptr) break;
      Client& client = record.clients[i];
      std::strncpy(client.name, name, sizeof client.name - 1);
      client.usage = allocator_private_client_usage(arena_, i);
    }
    allocator_arena_options options{};
    options.struct_size = sizeof options;
    if (allocator_arena_get_options(arena_, &options) == ALLOCATOR_OK) record.limit = options.limit;

    const Rss rss = read_rss();
    record.peak_rss = std::max(record.peak_rss, rss.peak);
    const auto begun = Clock::now();
    const bool is_new_peak = rss.now > record.sampled_rss + record.sampled_rss / 100;
    if (!is_new_peak || (!is_urgent && begun < next_walk_)) return;
    const uint64_t resident = stats.reserved_bytes == 0 ? 0 : read_arena_rss(arena_);
    record.sampled_arena_rss = std::min({resident, stats.reserved_bytes, rss.now});
    record.sampled_rss = rss.now;
    // Reading smaps walks the page tables, so it gets a tenth of the time at most.
    next_walk_ = begun + 10 * (Clock::now() - begun);
  }

  void unmap() noexcept {
    if (record_ != nullptr) munmap(record_, sizeof(Record));
    record_ = nullptr;
  }

  allocator_arena* arena_ = nullptr;
  Record* record_ = nullptr;
  pthread_t thread_{};
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_running_ = false;
  std::atomic<bool> is_requested_{false};
  Clock::time_point next_walk_;
};

/// It is never destroyed, because its thread still runs if a library calls exit().
inline Sampler& sampler = *new Sampler;

}  // namespace usage
