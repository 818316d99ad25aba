// A vendor's memory that tests can read, and on which work is pending until it is waited for.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstring>

#include "allocator/allocator.h"

struct Vendor {
  static inline std::atomic<long> regions{0}, events{0};

  static allocator_backend table() {
    allocator_backend table{};
    table.struct_size = sizeof table;
    table.device_count = 1;
    table.allocate = [](void*, int, size_t size, void** memory) {
      *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      madvise(*memory, size, MADV_HUGEPAGE);
      regions += *memory != MAP_FAILED;
      return *memory != MAP_FAILED ? 0 : 1;
    };
    table.free = [](void*, int, void* memory, size_t size) {
      munmap(memory, size);
      --regions;
    };
    table.copy = [](void*, int, void* to, const void* from, size_t size, allocator_direction,
                    allocator_stream) {
      std::memcpy(to, from, size);
      return 0;
    };
    table.zero = [](void*, int, void* memory, size_t size, allocator_stream) {
      std::memset(memory, 0, size);
      return 0;
    };
    table.synchronize = [](void*, int) { return 0; };
    table.record_event = [](void*, int, allocator_stream, void** event) {
      ++events;
      *event = &events;
      return 0;
    };
    table.query_event = [](void*, int, void*, int* passed) { return *passed = 0; };
    table.wait_event = [](void*, int, void*, allocator_stream) { return 0; };
    table.destroy_event = [](void*, int, void*) { --events; };
    return table;
  }
};
