#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

#include "base/aligned.hpp"
#include "base/assert.hpp"

namespace allocator::core {

/// Recycles metadata nodes. Only reserve() can fail, so a caller reserves first and then changes
/// its state without a way to be interrupted. Not thread-safe.
template <typename Node>
class NodePool {
  static_assert(std::is_trivially_destructible_v<Node>);

 public:
  /// Makes sure that the next `count` calls of make() succeed.
  void reserve(size_t count) {
    while (spare_count_ < count) {
      chunks_.push_back(std::make_unique<Chunk>());
      for (size_t i = kChunk; i-- > 0;) push(&chunks_.back()->cells[i]);
    }
  }

  Node* make() noexcept {
    ALLOCATOR_ASSERT(spare_count_ > 0);
    Cell* cell = spare_;
    spare_ = cell->next;
    --spare_count_;
    return new (cell) Node{};
  }

  /// Reserves and makes a node, which is recycled unless the caller releases it.
  auto make_unique() {
    reserve(1);
    const auto recycler = [this](Node* node) { recycle(node); };
    return std::unique_ptr<Node, decltype(recycler)>(make(), recycler);
  }

  void recycle(Node* node) noexcept { push(reinterpret_cast<Cell*>(node)); }

 private:
  static constexpr size_t kChunk = 64;

  union Cell {
    Cell* next;
    alignas(Node) std::byte node[sizeof(Node)];
  };

  struct Chunk : CacheAligned {
    Cell cells[kChunk];
  };

  void push(Cell* cell) noexcept {
    cell->next = spare_;
    spare_ = cell;
    ++spare_count_;
  }

  Cell* spare_ = nullptr;
  size_t spare_count_ = 0;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

}  // namespace allocator::core
