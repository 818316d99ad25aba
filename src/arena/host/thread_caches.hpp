#pragma once

#include <vector>

#include "arena/host/thread_cache.hpp"

namespace allocator::core {

/// The thread caches of one arena. A cache belongs to its thread, which deletes it. Every call
/// needs the arena's lock.
class ThreadCaches {
 public:
  /// Whether the kernel has membarrier (Linux 4.14). Without it nobody could flush the cache of a
  /// sleeping thread, so there are none.
  static bool are_supported() noexcept;

  /// Makes the calling thread's cache, or returns null.
  ThreadCache* add(Arena* arena) noexcept;
  /// Deletes the calling thread's cache, which ThreadCache::find() has just returned.
  void remove(ThreadCache* cache) noexcept;

  /// Has each thread that gets a cache call `function` as it ends. This is called once.
  static void call_at_thread_exit(void (*function)(void*)) noexcept;
  /// An arena in which the calling thread still has a cache, or null.
  static Arena* any_arena_of_thread() noexcept;

  /// Keeps the threads out of their caches, which may then be used from here, until resume().
  /// begin() and end() then give the paused caches: if the kernel refuses, only the caller's own.
  void pause(const Arena* arena) noexcept;
  void resume() noexcept;
  auto begin() const noexcept { return caches_.begin(); }
  auto end() const noexcept { return caches_.begin() + paused_count_; }
  bool are_all_paused() const noexcept { return end() == caches_.end(); }

  /// Leaves the paused caches to their threads, which delete them in time.
  void disown() noexcept;

  /// In the child of a fork, deletes the paused caches of the threads that were left behind.
  void delete_others(const Arena* arena) noexcept;

 private:
  std::vector<ThreadCache*> caches_;
  ptrdiff_t paused_count_ = 0;
  unsigned added_ = 0;
};

}  // namespace allocator::core
