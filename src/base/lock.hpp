#pragma once

#include <mutex>

namespace allocator::core {

inline void pause_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// A mutex for sections of some tens of nanoseconds. A waiter backs off for microseconds before it
/// sleeps, so the holder runs many sections with the data in its own cache.
class Lock {
 public:
  void lock() {
    for (int pauses = 64; pauses <= 1024; pauses *= 2) {
      if (mutex_.try_lock()) return;
      for (int i = 0; i < pauses; ++i) pause_processor();
    }
    mutex_.lock();
  }

  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace allocator::core
