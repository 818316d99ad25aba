#include "arena/host/slabs.hpp"

#include <bitset>
#include <cstdlib>
#include <memory>
#include <utility>

#include "base/aligned.hpp"

namespace allocator::core {
namespace {

uint32_t slot_count(unsigned size_class) {
  return static_cast<uint32_t>(kSlabSize / class_size(size_class));
}

}  // namespace

Slot Slabs::take(unsigned size_class, unsigned shard) noexcept {
  Span* slab = open_[shard][size_class];
  if (slab == nullptr) return {};
  const uint32_t index = slab->first_free;
  ALLOCATOR_ASSERT(index < slot_count(size_class) && !slab->records[index].is_live());
  slab->first_free = slab->records[index].next_free();
  if (slab->freed != 0) {
    --slab->freed;
    freed_bytes_ -= slab->slot_size;
  }
  if (++slab->taken == slot_count(size_class)) unlink(*slab);
  return {slab->address + size_t{index} * slab->slot_size, &slab->records[index]};
}

bool Slabs::give_back(Span& slab, uintptr_t address) noexcept {
  Record* record;
  slab.find_record(address, record);
  ALLOCATOR_ASSERT(!record->is_live() && slab.taken > 0);
  *record = Record::free(slab.first_free);
  slab.first_free = static_cast<uint32_t>(record - slab.records);
  ++slab.freed;
  freed_bytes_ += slab.slot_size;
  if (slab.taken-- == slot_count(slab.size_class)) link(slab);
  if (slab.taken != 0) return false;
  unlink(slab);
  freed_bytes_ -= size_t{slab.freed} * slab.slot_size;
  std::free(slab.records);
  heap_.give_back(slab.range);
  return true;
}

Refusal Slabs::add(Span& span, unsigned size_class, unsigned shard, Effort effort) {
  // One record more, never live, stands for the bytes that are left over at the end.
  const uint32_t count = slot_count(size_class) + 1;
  std::unique_ptr<void, decltype(&std::free)> records(
      allocate_cache_aligned(align_up(count * sizeof(Record), 64)), &std::free);

  const Result<PlacedRange> placed = heap_.take({kSlabSize, kSlabSize, effort}, Zone::fine);
  if (!placed) return placed.refusal();
  span.range = placed->range;
  span.size_class = size_class;
  span.records = static_cast<Record*>(records.release());
  for (uint32_t i = 0; i < count; ++i) span.records[i] = Record::free(i + 1);
  span.slot_size = static_cast<uint32_t>(class_size(size_class));
  span.reciprocal = UINT32_MAX / span.slot_size + 1;
  span.shard = shard;
  link(span);
  return Refusal::none;
}

bool Slabs::recommit(unsigned size_class, unsigned shard) noexcept {
  Span* slab = open_[kDecommitted][size_class];
  if (slab == nullptr || !heap_.pages().occupy(*slab->range->region, slab->range->addresses(),
                                               {kSlabSize, kSlabSize, Effort::grow})) {
    return false;
  }
  move(*slab, shard);
  return true;
}

void Slabs::decommit() noexcept {
  for (const auto& lists : open_) {
    for (Span* next : lists) {
      while (Span* slab = next) {
        next = slab->next;
        if (std::exchange(slab->freed, 0) == 0) continue;
        if (decommit(*slab) && slab->shard != kDecommitted) move(*slab, kDecommitted);
      }
    }
  }
  freed_bytes_ = 0;
}

/// Returns whether any part of the slab is decommitted.
bool Slabs::decommit(const Span& slab) noexcept {
  const uint32_t count = slot_count(slab.size_class);
  std::bitset<kSlabSize / class_size(0) + 1> is_free;
  for (uint32_t i = slab.first_free, left = count - slab.taken; left > 0; --left) {
    is_free[i] = true;
    i = slab.records[i].next_free();
  }
  Region& region = *slab.range->region;
  for (uint32_t begin = 0, end = 0; begin < count; begin = ++end) {
    while (is_free[end]) ++end;
    const size_t last = end == count ? kSlabSize : size_t{end} * slab.slot_size;
    heap_.pages().decommit_parts(
        region, {slab.address + size_t{begin} * slab.slot_size, slab.address + last}, false);
  }
  return region.test(&PageBits::partial, region.pages_touched(slab.range->addresses()).begin);
}

void Slabs::move(Span& slab, unsigned shard) noexcept {
  unlink(slab);
  slab.shard = shard;
  link(slab);
}

void Slabs::link(Span& slab) noexcept {
  Span*& first = open_[slab.shard][slab.size_class];
  slab.previous = nullptr;
  slab.next = first;
  if (first != nullptr) first->previous = &slab;
  first = &slab;
}

void Slabs::unlink(Span& slab) noexcept {
  Span*& first = open_[slab.shard][slab.size_class];
  (slab.previous != nullptr ? slab.previous->next : first) = slab.next;
  if (slab.next != nullptr) slab.next->previous = slab.previous;
}

}  // namespace allocator::core
