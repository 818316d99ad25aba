#include "arena/host/address_map.hpp"

#include <sys/mman.h>

namespace allocator::core {

bool AddressMap::prepare(Interval addresses) noexcept {
  constexpr size_t kLeafBytes = kLeafSpan / kCell * sizeof(Cell);
  for (size_t i = addresses.begin / kLeafSpan; i <= (addresses.end - 1) / kLeafSpan; ++i) {
    if (leaves_[i].load(std::memory_order_acquire) != nullptr) continue;
    // A leaf comes from the kernel in small pages, so that only the parts in use are resident.
    void* leaf =
        mmap(nullptr, kLeafBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (leaf == MAP_FAILED) return false;
    madvise(leaf, kLeafBytes, MADV_NOHUGEPAGE);
    Cell* none = nullptr;
    if (!leaves_[i].compare_exchange_strong(none, static_cast<Cell*>(leaf))) {
      munmap(leaf, kLeafBytes);
    }
  }
  return true;
}

}  // namespace allocator::core
