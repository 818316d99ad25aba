#include "arena/host/address_map.hpp"

#include <sys/mman.h>

namespace allocator::core {

AddressMap::SpareLeaf::SpareLeaf() noexcept {
  // A leaf comes from the kernel in small pages, so that only the parts in use are resident.
  void* leaf =
      mmap(nullptr, kLeafBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  cells_ = leaf != MAP_FAILED ? static_cast<Cell*>(leaf) : nullptr;
  if (cells_ != nullptr) madvise(cells_, kLeafBytes, MADV_NOHUGEPAGE);
}

AddressMap::SpareLeaf::~SpareLeaf() {
  if (cells_ != nullptr) munmap(cells_, kLeafBytes);
}

void AddressMap::SpareLeaf::use_for(uintptr_t address) noexcept {
  Cell* none = nullptr;
  if (leaves_[address / kLeafSpan].compare_exchange_strong(none, cells_)) cells_ = nullptr;
}

bool AddressMap::prepare(Interval addresses) noexcept {
  for (size_t i = addresses.begin / kLeafSpan; i <= (addresses.end - 1) / kLeafSpan; ++i) {
    if (leaves_[i].load(std::memory_order_acquire) != nullptr) continue;
    SpareLeaf leaf;
    if (!leaf) return false;
    leaf.use_for(i * kLeafSpan);
  }
  return true;
}

}  // namespace allocator::core
