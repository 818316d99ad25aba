#include "arena/arena.hpp"

#include "abi/barrier.hpp"
#include "arena/registry.hpp"

using namespace allocator::core;

allocator_status allocator_arena_create(allocator_device device,
                                        const allocator_arena_options* options,
                                        allocator_arena** arena) {
  return guarded([&] {
    required(arena, "arena");
    allocator_arena_options chosen = ALLOCATOR_ARENA_OPTIONS_INIT;
    if (options != nullptr) std::memcpy(&chosen, options, common_size(options, "options"));
    *arena = wrap(Arena::create(device, chosen, open_backend(device)));
  });
}

allocator_status allocator_arena_default(allocator_device device, allocator_arena** arena) {
  return guarded([&] {
    required(arena, "arena");
    *arena = wrap(Registry::instance().default_arena(device));
    allocator_arena_retain(*arena);
  });
}

void allocator_arena_retain(allocator_arena* arena) {
  if (arena != nullptr) unwrap(arena)->retain();
}

void allocator_arena_release(allocator_arena* arena) {
  if (arena != nullptr) unwrap(arena)->release();
}

allocator_device allocator_arena_device(const allocator_arena* arena) {
  return arena != nullptr ? reinterpret_cast<const Arena*>(arena)->device() : ALLOCATOR_CPU;
}

allocator_status allocator_arena_get_options(allocator_arena* arena,
                                             allocator_arena_options* options) {
  return guarded(
      [&] { write_struct(options, unwrap(required(arena, "arena"))->options(), "options"); });
}

allocator_status allocator_arena_set_limit(allocator_arena* arena, uint64_t limit) {
  return guarded([&] { unwrap(required(arena, "arena"))->set_limit(limit); });
}

allocator_status allocator_arena_set_idle_delay(allocator_arena* arena, double seconds) {
  return guarded([&] { unwrap(required(arena, "arena"))->set_idle_delay(seconds); });
}

allocator_status allocator_arena_set_huge_pages(allocator_arena* arena, int enabled) {
  return guarded([&] { unwrap(required(arena, "arena"))->set_huge_pages(enabled != 0); });
}

uint64_t allocator_arena_trim(allocator_arena* arena) {
  return arena != nullptr ? unwrap(arena)->trim() : 0;
}

allocator_status allocator_arena_check(allocator_arena* arena, int leaks) {
  return guarded([&] { unwrap(required(arena, "arena"))->check(leaks != 0); });
}

allocator_status allocator_arena_stats(allocator_arena* arena, allocator_stats* stats) {
  return guarded([&] { write_struct(stats, unwrap(required(arena, "arena"))->stats(), "stats"); });
}

void allocator_arena_reset_peaks(allocator_arena* arena) {
  if (arena != nullptr) unwrap(arena)->reset_peaks();
}
