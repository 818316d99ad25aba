#include "arena/host/thread_cache.hpp"

#include <algorithm>

namespace allocator::core {
namespace {

constexpr size_t kBinBytes = 3 * MiB;

}  // namespace

ThreadCache::ThreadCache(Arena* arena, unsigned shard)
    : arena_(arena), open_to_(arena), shard_(shard) {
  for (unsigned size_class = 0; size_class < kClasses; ++size_class) {
    const auto fitting = static_cast<uint32_t>(kBinBytes / class_size(size_class));
    Slot* slots = slots_[size_class];
    bins_[size_class] = {slots, slots, slots + std::min(kDepth, fitting)};
  }
}

ThreadCache* ThreadCache::search(const Arena* arena) noexcept {
  ThreadCache** link = &first_of_thread_;
  while (ThreadCache* cache = *link) {
    const Arena* owner = cache->arena();
    if (owner != nullptr && owner != arena) {
      link = &cache->next_of_thread_;
      continue;
    }
    *link = cache->next_of_thread_;
    if (owner == nullptr) {
      delete cache;
      continue;
    }
    cache->next_of_thread_ = first_of_thread_;
    return first_of_thread_ = cache;
  }
  return nullptr;
}

Slot ThreadCache::take(unsigned size_class, size_t alignment) noexcept {
  // A miss on a class that has no slabs costs a search of the heap, so its neighbours stand in.
  const unsigned last = size_class < kSmallClasses ? size_class : size_class + 2;
  for (; size_class <= last && size_class < kClasses; ++size_class) {
    if (bins_[size_class].offers(alignment)) return bins_[size_class].pop();
  }
  return {};
}

void ThreadCache::keep(unsigned size_class, Slot slot, Blocks& blocks) noexcept {
  floor_ = int64_t{kLargestCached} - kMostUnreportedBytes;
  Bin& bin = bins_[size_class];
  if (!bin.is_full()) return bin.push(slot);
  const uint32_t leaving = size_class < kSmallClasses ? kDepth / 2 : 1;
  for (uint32_t i = 0; i < leaving; ++i) blocks.give_back(bin.bottom[i].address);
  bin.top = std::copy(bin.bottom + leaving, bin.top, bin.bottom);
  bin.push(slot);
}

void ThreadCache::refill(unsigned size_class, Blocks& blocks) noexcept {
  if (size_class >= kSmallClasses) return;
  Bin& bin = bins_[size_class];
  Slot* const first = bin.top;
  while (bin.top < bin.bottom + kDepth / 2) {
    const Slot slot = blocks.slabs().take(size_class, shard_);
    if (slot.record == nullptr) break;
    bin.push(slot);
  }
  std::reverse(first, bin.top);  // The slots are then handed out in rising order.
}

void ThreadCache::flush(Blocks& blocks) noexcept {
  floor_ = INT64_MAX;
  for (Bin& bin : bins_) {
    while (bin.top != bin.bottom) blocks.give_back(bin.pop().address);
  }
}

}  // namespace allocator::core
