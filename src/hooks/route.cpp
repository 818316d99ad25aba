#include "hooks/route.hpp"

#include <stdexcept>
#include <utility>

#include "abi/barrier.hpp"
#include "arena/registry.hpp"
#include "hooks/hooks.h"

namespace allocator::core {

void* allocate_or_throw(Arena& arena, size_t size, Client client, const char* preamble) {
  uintptr_t address = 0;
  if (!arena.try_allocate(size, ALLOCATOR_MIN_ALIGNMENT, client, address) &&
      guarded([&] { address = arena.allocate(size, ALLOCATOR_MIN_ALIGNMENT, client); })) {
    throw std::runtime_error(std::string(preamble) + kRefusalPrefix + allocator_last_error());
  }
  return as_pointer(address);
}

}  // namespace allocator::core

using namespace allocator::core;

const char* allocator_private_client_name(uint32_t client) {
  return client < kClientNames.size() ? kClientNames[client] : nullptr;
}

allocator_status allocator_private_route(uint32_t clients) {
  return guarded([&] {
    Arena* arena = Registry::instance().default_arena(ALLOCATOR_CPU);
    for (size_t i = 0; i < kClientNames.size(); ++i) {
      process_routes[i] = (clients >> i) & 1 ? arena : nullptr;
    }
  });
}

void allocator_private_route_thread(allocator_arena* arena, uint32_t clients) {
  allocator_arena_retain(arena);
  const ThreadRoute route{unwrap(arena), arena != nullptr ? clients : 0};
  allocator_arena_release(wrap(std::exchange(thread_route, route).arena));
}

int allocator_private_is_routed(uint32_t client) {
  return arena_for(static_cast<Client>(client)) != nullptr;
}

allocator_private_usage allocator_private_client_usage(allocator_arena* arena, uint32_t client) {
  const Usage usage = unwrap(arena)->usage(static_cast<Client>(client));
  return {usage.allocated_bytes - usage.freed_bytes, usage.allocated_bytes, usage.allocations};
}
