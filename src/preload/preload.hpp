// What the preloaded library and the core know of each other. The library is loaded into every
// process that `allocator run` leads to, Python or not, so it needs only the C library. It passes
// every call to the next malloc until the core gives it a Server.
#pragma once

#include <cstddef>

namespace allocator::preload {

/// Smaller requests always stay with the system's malloc, which is as fast for them.
constexpr size_t kSmallestServed = 64 * 1024;

/// Every block that a Server gives has this alignment, so most other pointers are told at a glance.
constexpr size_t kServedAlignment = 64;

/// The core's reply to a request.
struct Answer {
  /// If this is false, the request is the system's to meet.
  bool is_served;
  /// This is null if the request is refused.
  void* block;
};

/// The core's functions, which the library calls. None of them changes errno.
struct Server {
  /// `caller` is the address that the request returns to.
  Answer (*allocate)(size_t size, size_t alignment, bool zeroed, const void* caller);
  /// Takes one of the server's own blocks.
  Answer (*reallocate)(void* block, size_t size);
  /// Returns false, and does nothing, if the block is not the server's.
  bool (*free)(void* block);
  /// Gives zero if the block is not the server's.
  size_t (*size_of)(void* block);
};

/// What the library offers the core.
struct Library {
  /// Whether it gets the process's calls of `malloc` and `free`, which are the core's own.
  bool (*is_first)(void* (*malloc)(size_t), void (*free)(void*));
  void (*attach)(const Server* server);

  /// A function that is given a block: the library's own, and the one that it passes calls to.
  struct Function {
    const char* name;
    void* own;
    void* next;
  };
  Function takers[3];
};

/// The name of the library's one function for the core, which returns a Library.
constexpr const char* kDescribeFunction = "allocator_preload_describe";

}  // namespace allocator::preload
