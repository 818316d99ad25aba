#include "arena/registry.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "arena/arena.hpp"
#include "base/error.hpp"

namespace allocator::core {
namespace {

// Made as the library loads: a fork in the middle of a lazy start would leave the child waiting.
[[maybe_unused]] const Registry& made_early = Registry::instance();

bool is_debug_in_environment() {
  const char* text = std::getenv("ALLOCATOR_DEBUG");
  const std::string_view value = text != nullptr ? text : "";
  if (!value.empty() && value != "0" && value != "1") reject("ALLOCATOR_DEBUG must be 0 or 1");
  return value == "1";
}

}  // namespace

Registry& Registry::instance() {
  static Registry* const registry = new Registry;
  return *registry;
}

Registry::Registry()
    : tender_([] { return instance().tend_all(); }),
      has_thread_key_(pthread_key_create(&thread_key_, at_thread_exit) == 0) {
  pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  std::atexit(at_exit);
}

Arena* Registry::adopt(std::unique_ptr<Arena> arena) {
  const std::lock_guard<std::mutex> guard(mutex_);
  arenas_.push_back(arena.get());
  return arena.release();
}

Arena* Registry::own_arena(Device device, bool staging) {
  const std::lock_guard<std::mutex> guard(mutex_);
  Arena*& arena = defaults_[{device, staging}];
  if (arena == nullptr) {
    allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
    if (staging) options.limit = 4 * MiB;
    if (device == ALLOCATOR_CPU) options.debug = is_debug_in_environment();
    arenas_.reserve(arenas_.size() + 1);
    arena = new Arena(device, options, open_backend(device), {});
    arenas_.push_back(arena);
  }
  return arena;
}

void Registry::forget_defaults(Vendor vendor) {
  std::vector<Arena*> forgotten;
  {
    const std::lock_guard<std::mutex> guard(mutex_);
    for (auto& [key, arena] : defaults_) {
      if (arena != nullptr && vendor_of(key.first) == vendor)
        forgotten.push_back(std::exchange(arena, nullptr));
    }
  }
  for (Arena* arena : forgotten) arena->release();
}

void Registry::close(Arena* arena) noexcept {
  bool may_end;
  {
    const std::lock_guard<std::mutex> guard(mutex_);
    may_end = arena->close();
  }
  arena->trim();  // may wait for a device, which must not hold up every other arena
  const Arena::Call call(*arena);
  arena->closed_ = may_end;
}

void Registry::destroy(Arena* arena) noexcept {
  {
    const std::lock_guard<std::mutex> guard(mutex_);
    arenas_.erase(std::find(arenas_.begin(), arenas_.end(), arena));
  }
  arena->trim();  // a debug arena inspects the blocks that it held back
  delete arena;
  tender_.remind();
}

void Registry::wake() noexcept { tender_.wake(); }

bool Registry::watch_thread() noexcept {
  return has_thread_key_ && pthread_setspecific(thread_key_, this) == 0;
}

double Registry::tend_all() noexcept {
  const std::lock_guard<std::mutex> guard(mutex_);
  double next = INFINITY;
  for (Arena* arena : arenas_) {
    if (arena->ordered_ == nullptr) next = std::min(next, arena->tend(read_clock()));
  }
  return next;
}

void Registry::at_thread_exit(void*) noexcept {
  const std::lock_guard<std::mutex> guard(instance().mutex_);
  while (ThreadCache* cache = ThreadCaches::pop_own()) {
    if (Arena* arena = cache->arena()) arena->retire(*cache);
    delete cache;
  }
}

void Registry::before_fork() noexcept {
  Registry& registry = instance();
  registry.tender_.before_fork();
  registry.mutex_.lock();
  for (Arena* arena : registry.arenas_) arena->before_fork();
}

void Registry::after_fork(bool in_child) noexcept {
  Registry& registry = instance();
  for (Arena* arena : registry.arenas_) arena->after_fork(in_child);
  registry.is_forked_ |= in_child;
  registry.mutex_.unlock();
  registry.tender_.after_fork();
}

void Registry::at_exit() noexcept {
  Registry& registry = instance();
  registry.tender_.stop();
  const std::lock_guard<std::mutex> guard(registry.mutex_);
  // Frameworks keep blocks of the default arena to the very end, and a child has its parent's.
  const auto host = registry.defaults_.find({ALLOCATOR_CPU, false});
  for (Arena* arena : registry.arenas_) {
    const bool is_default = host != registry.defaults_.end() && arena == host->second;
    arena->report_at_exit(/*leaks=*/!is_default && !registry.is_forked_);
  }
}

}  // namespace allocator::core
