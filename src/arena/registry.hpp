#pragma once

#include <pthread.h>
#include <sys/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "arena/tender.hpp"
#include "device/device.hpp"

namespace allocator::core {

class Arena;

/// Knows every arena, and sees them through what concerns the whole process: a thread's end, a
/// fork, idle time and exit. It is never destroyed, since frameworks free their blocks after main
/// returns. Its lock is taken before any arena's.
class Registry {
 public:
  static Registry& instance();

  /// Takes an arena that has its first reference.
  Arena* adopt(std::unique_ptr<Arena> arena);

  /// The process's own arena for `device`. The registry's reference keeps it for good.
  Arena* default_arena(Device device) { return own_arena(device, false); }
  /// The one that copies between a GPU and pageable memory go through.
  Arena* staging_arena(Device pinned) { return own_arena(pinned, true); }
  /// Lets go of both on a vendor's GPUs, before its driver is replaced.
  void forget_defaults(Vendor vendor);

  /// For an arena that has lost its last reference.
  void close(Arena* arena) noexcept;
  void destroy(Arena* arena) noexcept;

  /// For an arena that has come to hold idle memory.
  void wake() noexcept;

  /// Arranges for the calling thread's caches to be returned when it ends. Takes no lock.
  bool watch_thread() noexcept;

 private:
  Registry();

  Arena* own_arena(Device device, bool staging);
  double tend_all() noexcept;
  static void at_thread_exit(void*) noexcept;
  static void before_fork() noexcept;
  static void after_fork(bool in_child) noexcept;
  static void at_exit() noexcept;

  std::mutex mutex_;
  std::vector<Arena*> arenas_;
  std::map<std::pair<Device, bool>, Arena*> defaults_;
  Tender tender_;
  pthread_key_t thread_key_;
  bool has_thread_key_;
  /// A forked child inherits live blocks that are not its leaks.
  bool is_forked_ = false;
};

}  // namespace allocator::core
