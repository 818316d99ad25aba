#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "arena/host/purge_thread.hpp"
#include "base/lock.hpp"
#include "device/device.hpp"

namespace allocator::core {

class Arena;

/// Lists every arena, and tells each of what happens to the whole process: a thread's end, a
/// fork, idle time and exit. It is never destroyed, since frameworks free their blocks after main
/// returns. Its lock is taken before any arena's.
class Registry {
 public:
  static Registry& instance();

  /// Takes an arena that has its first reference.
  Arena* adopt(std::unique_ptr<Arena> arena);

  /// The process's own arena for `device`. The registry's reference never ends.
  Arena* default_arena(Device device) { return own_arena(device, false); }
  /// The pinned arena that copies between a GPU and pageable memory go through.
  Arena* staging_arena(Device pinned) { return own_arena(pinned, true); }
  /// Releases both kinds of arena on a vendor's GPUs, before its driver is replaced.
  void forget_defaults(Vendor vendor);

  /// An arena calls the first when it loses its last reference, and the second after its last
  /// block.
  void close(Arena* arena) noexcept;
  void destroy(Arena* arena) noexcept;

  /// Wakes the purge thread, for an arena that has come to hold idle memory.
  void wake() noexcept;

 private:
  Registry();

  Arena* own_arena(Device device, bool staging);
  double purge_all() noexcept;
  static void at_thread_exit(void*) noexcept;
  static void before_fork() noexcept;
  static void after_fork(bool in_child) noexcept;
  static void at_exit() noexcept;

  Mutex mutex_;
  std::vector<Arena*> arenas_;
  std::map<std::pair<Device, bool>, Arena*> defaults_;
  PurgeThread purge_thread_;
  /// A forked child inherits live blocks that are not its leaks.
  bool is_forked_ = false;
};

}  // namespace allocator::core
