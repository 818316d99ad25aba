// A fixed job that takes an arena down each of its paths, and carries on after any refusal. It uses
// no heap memory itself, so every failure that is injected falls on the library.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "../native/harness.hpp"
#include "../native/patterns.hpp"
#include "allocator/allocator.h"
#include "injection.hpp"

/// The only acceptable failure is a lack of memory, with a message.
inline bool succeeded(allocator_status status) {
  CHECK(status == ALLOCATOR_OK || (status == ALLOCATOR_OUT_OF_MEMORY && *allocator_last_error()));
  return status == ALLOCATOR_OK;
}

class Job {
 public:
  static constexpr size_t KiB = allocator::core::KiB, MiB = allocator::core::MiB;
  static constexpr size_t kLimit = 96 * MiB;

  explicit Job(allocator_arena* arena) : arena_(arena) {}

  void run() {
    for (size_t i = 0; i < 12; ++i) allocate(i, size_t{40} << i, 0, i % 2);
    in_another_thread();
    recycle_pages();
    reallocate_every_way();
    leave_survivors();
    fork_and_free();
    for (size_t i = 40; i < 44; ++i) allocate(i, 30 * MiB, 0, false);  // These run into the limit.
    for (size_t i = 40; i < 44; ++i) free(i);
    allocate(40, 33 * MiB, 0, true);
    reallocate(40, 36 * MiB);
    allocate(41, 5, 2 * MiB, false);
    succeeded(allocator_arena_check(arena_, 0));
  }

  void free_all() {
    for (size_t i = 0; i < blocks_.size(); ++i) free(i);
  }

  /// Holds the arena's statistics against what the job knows.
  allocator_stats audit() const {
    allocator_stats stats{};
    stats.struct_size = sizeof stats;
    CHECK(allocator_arena_stats(arena_, &stats) == ALLOCATOR_OK);
    size_t live = 0, count = 0;
    for (const Patterned& block : blocks_) {
      live += block.size;
      count += block.size != 0;
    }
    CHECK(stats.live_bytes == live && stats.allocations - stats.frees == count);
    CHECK(live <= stats.reserved_bytes && stats.peak_reserved_bytes <= kLimit);
    CHECK(stats.failures == refusals_ && stats.faults == 0);
    return stats;
  }

  uint64_t refusals() const { return refusals_; }

 private:
  /// Frees large blocks between live ones, and asks for what fits in none of the holes.
  void recycle_pages() {
    // Only huge pages are moved, and blocks earn those by being filled.
    is_dense_ = true;
    for (size_t i = 12; i < 16; ++i) allocate(i, 4 * MiB, 0, false);
    for (size_t i = 12; i < 16; ++i) free(i);
    is_dense_ = false;
    for (size_t i = 12; i < 18; ++i) allocate(i, 4 * MiB + i * KiB, 0, false);
    for (size_t i = 12; i < 18; i += 2) free(i);
    allocate(12, 7 * MiB, 0, false);
    free(12);
    allocate(12, 9 * MiB, 0, true);
    free(12);
    allocator_arena_trim(arena_);
  }

  void reallocate_every_way() {
    reallocate(0, 50);
    reallocate(1, 300 * KiB);
    reallocate(13, 7 * MiB);
    reallocate(13, 14 * MiB);
    reallocate(17, 6 * MiB);
    reallocate(15, 1 * MiB);
    for (size_t i = 13; i < 18; ++i) free(i);
  }

  void leave_survivors() {
    for (size_t i = 20; i < 36; ++i) allocate(i, 700 * KiB, 0, false);
    for (size_t i = 20; i < 36; ++i) {
      if (i % 5 != 0) free(i);
    }
    allocator_arena_trim(arena_);
    allocate(21, 900 * KiB, 0, true);
  }

  void in_another_thread() {
    const auto entry = [](void* context) -> void* {
      auto& job = *static_cast<Job*>(context);
      job.free(2);
      job.allocate(2, 1000, 0, false);
      job.allocate(19, 20 * KiB, 4096, true);
      return nullptr;
    };
    pthread_t thread;
    CHECK(__real_pthread_create(&thread, nullptr, entry, this) == 0);
    pthread_join(thread, nullptr);
  }

  void fork_and_free() {
    const pid_t child = fork();
    if (child == 0) _exit(0);
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    free(20);
    free(21);
  }

  /// The host's arena ignores streams, but the others follow them.
  allocator_stream next_stream() { return allocator::core::as_pointer(++calls_ % 3); }

  void allocate(size_t index, size_t size, size_t alignment, bool zeroed) {
    CHECK(blocks_[index].size == 0);
    void* pointer = nullptr;
    const allocator_stream stream = next_stream();
    const auto call = zeroed ? allocator_allocate_zeroed : allocator_allocate;
    if (succeeded(call(arena_, size, alignment, stream, &pointer))) {
      blocks_[index] = {allocator::core::as_address(pointer), size, calls_};
      // A wide stride saves page faults, which are most of the cost.
      blocks_[index].stride = is_dense_ ? 4 * KiB : size < 16 * MiB ? 64 * KiB : 1 * MiB;
      CHECK(!zeroed || blocks_[index].is_zero());
      blocks_[index].write();
      if (index % 4 == 0) succeeded(allocator_record_stream(arena_, pointer, next_stream()));
      if (index % 4 == 1) succeeded(allocator_record_work(arena_, pointer, next_stream()));
      if (index % 3 == 0) succeeded(allocator_order_after(arena_, pointer, stream, next_stream()));
    } else {
      CHECK(pointer == nullptr);
      ++refusals_;
    }
    audit();
  }

  void reallocate(size_t index, size_t size) {
    Patterned& block = blocks_[index];
    void* pointer = allocator::core::as_pointer(block.address);
    if (succeeded(allocator_reallocate(arena_, size, 0, next_stream(), &pointer))) {
      block.address = allocator::core::as_address(pointer);
      CHECK(block.is_intact(size));
      block.size = size;
      block.write();
    } else {
      CHECK(allocator::core::as_address(pointer) == block.address && block.is_intact());
      ++refusals_;
    }
    audit();
  }

  void free(size_t index) {
    Patterned& block = blocks_[index];
    CHECK(block.is_intact());
    allocator_free(arena_, allocator::core::as_pointer(block.address), next_stream());
    block = {};
    audit();
  }

  allocator_arena* const arena_;
  std::array<Patterned, 44> blocks_;
  bool is_dense_ = false;
  uint64_t calls_ = 0;
  uint64_t refusals_ = 0;
};
