#pragma once

#include <atomic>
#include <cstdint>

#include "arena/host/span.hpp"
#include "base/assert.hpp"
#include "base/compiler.hpp"

namespace allocator::core {

/// Finds the span of any address in the process, in two loads and without a lock. No span is
/// smaller than a cell, so at most one starts in each. A slab is entered in all its cells, and a
/// single block in its first.
class AddressMap {
  using Cell = std::atomic<Span*>;

 public:
  static constexpr size_t kCell = kLargestSmall;

  /// One table, made before it is known which addresses will need it. False if that failed.
  class SpareLeaf {
   public:
    SpareLeaf() noexcept;
    SpareLeaf(const SpareLeaf&) = delete;
    ~SpareLeaf();
    explicit operator bool() const noexcept { return cells_ != nullptr; }
    /// Does what prepare() does for one address, but cannot fail.
    void use_for(uintptr_t address) noexcept;

   private:
    Cell* cells_;
  };

  /// Null for memory that no arena has handed out.
  static Span* find(uintptr_t address) noexcept {
    if (ALLOCATOR_UNLIKELY(address >= kAddressSpace)) return nullptr;
    const Cell* leaf = leaves_[address / kLeafSpan].load(std::memory_order_acquire);
    if (ALLOCATOR_UNLIKELY(leaf == nullptr)) return nullptr;
    return leaf[address % kLeafSpan / kCell].load(std::memory_order_acquire);
  }

  /// Makes the tables that set() needs for `addresses`, and returns whether it could. They stay.
  static bool prepare(Interval addresses) noexcept;

  static void set(uintptr_t address, Span* span) noexcept {
    Cell* leaf = leaves_[address / kLeafSpan].load(std::memory_order_acquire);
    ALLOCATOR_ASSERT(leaf != nullptr);
    ALLOCATOR_ASSERT((span == nullptr) != (find(address) == nullptr));
    leaf[address % kLeafSpan / kCell].store(span, std::memory_order_release);
  }

 private:
  static constexpr size_t kLeafSpan = 4 * GiB;
  static constexpr size_t kLeafBytes = kLeafSpan / kCell * sizeof(Cell);

  static inline std::atomic<Cell*> leaves_[kAddressSpace / kLeafSpan];
};

}  // namespace allocator::core
