#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <unordered_map>

#include "arena/common/faults.hpp"
#include "arena/host/blocks.hpp"

namespace allocator::core {

/// Watches the blocks of a debug arena. Each is followed by a guard; once freed, it is filled with
/// a pattern and held back from reuse for a while. Not thread-safe.
class Debugger {
 public:
  static constexpr size_t kGuard = 64;

  Debugger(Blocks& blocks, Faults& faults) : blocks_(blocks), faults_(faults) {}

  /// The block has room for the guard after its `size` bytes.
  void watch(uintptr_t address, size_t size, Client client);

  /// The size that the caller asked for.
  size_t size_of(uintptr_t address) const noexcept { return index_.find(address)->second->size; }

  /// Takes over a block that was just freed.
  void hold(uintptr_t address) noexcept;
  /// Gives held blocks back, oldest first, until they take no more than `bytes`.
  void hold_at_most(size_t bytes) noexcept;

  void inspect_all() noexcept;

  /// Each gives an empty string if there is nothing to say.
  std::string describe_held(uintptr_t address) const;
  std::string describe_live() const;

 private:
  struct Block {
    uintptr_t address;
    size_t size;
    Client client;
    uint64_t serial;
    bool freed;

    std::string describe() const;
    Interval guard() const { return {address + size, address + size + kGuard}; }
    Interval overwritten() const;
  };
  class Access;

  void inspect(const Block& block) noexcept;

  Blocks& blocks_;
  Faults& faults_;
  /// Blocks pass between the two by splicing, which cannot fail.
  std::list<Block> live_;
  std::list<Block> held_;
  std::unordered_map<uintptr_t, std::list<Block>::iterator> index_;
  size_t held_bytes_ = 0;
  uint64_t serial_ = 0;
};

}  // namespace allocator::core
