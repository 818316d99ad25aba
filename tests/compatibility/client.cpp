// Uses all of allocator.hpp, as a program written for the first release. It must go on compiling.
#include <allocator/allocator.hpp>
#include <type_traits>

using allocator::Arena;
using allocator::Buffer;
using allocator::MemoryResource;

#define GIVES(type, ...) static_assert(std::is_same_v<decltype(__VA_ARGS__), type>)

static_assert(std::is_base_of_v<std::runtime_error, allocator::Error>);
static_assert(std::is_base_of_v<std::bad_alloc, allocator::OutOfMemory>);
static_assert(std::is_base_of_v<std::pmr::memory_resource, MemoryResource>);
static_assert(std::is_base_of_v<allocator_plan, allocator::Plan>);
static_assert(std::is_nothrow_copy_constructible_v<Arena> && std::is_copy_assignable_v<Arena>);
static_assert(std::is_nothrow_move_constructible_v<Buffer> && std::is_move_assignable_v<Buffer>);

void errors(const allocator::Error& error) {
  GIVES(void, allocator::check(ALLOCATOR_OK));
  GIVES(allocator_status, error.status());
}

void devices(const std::string& name) {
  GIVES(allocator_device, allocator::parse_device(name));
  GIVES(std::string, allocator::device_name(ALLOCATOR_CPU));
  GIVES(allocator_device, allocator::device_for(name, ALLOCATOR_MEMORY_DEFAULT));
  GIVES(allocator_device, allocator::device_for(name, ALLOCATOR_MEMORY_DEFAULT, 1));
}

void arenas(const Arena& arena, const allocator_arena_options& options, allocator_stream stream) {
  GIVES(Arena, Arena());
  GIVES(Arena, Arena(ALLOCATOR_CPU));
  GIVES(Arena, Arena(ALLOCATOR_CPU, options));
  GIVES(Arena, Arena::share(arena.handle()));
  GIVES(Arena, Arena::default_for());
  GIVES(Arena, Arena::default_for(ALLOCATOR_CPU));
  GIVES(Buffer, arena.allocate(1));
  GIVES(Buffer, arena.allocate(1, 64, stream));
  GIVES(Buffer, arena.allocate_zeroed(1));
  GIVES(Buffer, arena.allocate_zeroed(1, 64, stream));
  GIVES(allocator_stats, arena.stats());
  GIVES(void, arena.set_limit(ALLOCATOR_NO_LIMIT));
  GIVES(void, arena.reset_peaks());
  GIVES(uint64_t, arena.trim());
  GIVES(allocator_device, arena.device());
  GIVES(allocator_arena*, arena.handle());
  GIVES(const Arena&, MemoryResource().arena());
  GIVES(const Arena&, MemoryResource(arena).arena());
}

void buffers(const Buffer& fixed, Buffer& buffer, allocator_stream stream) {
  GIVES(Buffer, Buffer());
  GIVES(void*, fixed.data());
  GIVES(size_t, fixed.size());
  GIVES(void, fixed.record_stream(stream));
  GIVES(void, buffer.resize(1));
  GIVES(void, buffer.swap(buffer));
}

void plans(const allocator_problem& problem, const allocator_plan_options& options) {
  GIVES(allocator::Plan, allocator::solve(problem));
  GIVES(std::vector<int64_t>, allocator::solve(problem, options).offsets);
  GIVES(bool, allocator::solve(problem).is_optimal());
}
