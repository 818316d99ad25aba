#include "arena/host/blocks.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

namespace allocator::core {
namespace {

uint32_t slot_count(unsigned size_class) {
  return static_cast<uint32_t>(kSlabSize / class_size(size_class));
}

void enter(const Span& span, Span* value) {
  const size_t extent = span.is_slab() ? kSlabSize : AddressMap::kCell;
  for (size_t offset = 0; offset < extent; offset += AddressMap::kCell) {
    AddressMap::set(span.address + offset, value);
  }
}

}  // namespace

Result<FreeBlock> Blocks::take(const Request& request, Effort effort, unsigned shard) {
  const unsigned size_class = class_for(request.size, request.alignment);
  if (size_class < kSmallClasses) return take_slot(size_class, effort, shard);
  // At the limit, rounding up to a class could refuse what fits.
  return take_range(request, effort == Effort::exact ? kUncached : size_class, effort);
}

Result<FreeBlock> Blocks::take_slot(unsigned size_class, Effort effort, unsigned shard) {
  const unsigned shards = effort == Effort::exact ? kShards : 1;
  for (unsigned i = 0; i < shards; ++i) {
    const Slot slot = take_spare(size_class, (shard + i) % kShards);
    if (slot.record != nullptr) return FreeBlock{slot};
  }
  const Result<Span*> slab = add_slab(size_class, effort, shard);
  if (!slab) return slab.refusal();
  return FreeBlock{take_spare(size_class, shard)};
}

Result<FreeBlock> Blocks::take_range(const Request& request, unsigned size_class, Effort effort) {
  const size_t size =
      size_class == kUncached ? std::max(request.size, AddressMap::kCell) : class_size(size_class);
  spans_.reserve(1);
  const Result<PlacedRange> placed = heap_.take(
      {size, request.alignment, effort, /*pool=*/0, request.zeroed}, heap_.zone_for(size, effort));
  if (!placed) return placed.refusal();
  Span* span = make_span(placed->range, size_class);
  span->uncached_size = request.size;
  span->records = &span->only_record;
  enter(*span, span);
  return FreeBlock{{span->address, span->records}, placed->zeros};
}

Slot Blocks::take_spare(unsigned size_class, unsigned shard) noexcept {
  Span* slab = open_slabs_[shard][size_class];
  if (slab == nullptr) return {};
  const uint32_t index = slab->first_free;
  ALLOCATOR_ASSERT(index < slot_count(size_class) && !slab->records[index].is_live());
  slab->first_free = slab->records[index].next_free();
  if (++slab->taken == slot_count(size_class)) unlink(slab);
  return {slab->address + size_t{index} * slab->slot_size, &slab->records[index]};
}

void Blocks::give_back(uintptr_t address) noexcept {
  Span* span = AddressMap::find(address);
  ALLOCATOR_ASSERT(span != nullptr && span->arena == arena_);
  if (!span->is_slab()) return end_span(span);

  Record* record;
  span->find_record(address, record);
  ALLOCATOR_ASSERT(!record->is_live() && span->taken > 0);
  *record = Record::free(span->first_free);
  span->first_free = static_cast<uint32_t>(record - span->records);
  if (span->taken-- == slot_count(span->size_class)) link(span);
  if (span->taken != 0) return;
  unlink(span);
  std::free(span->records);
  end_span(span);
}

Result<uintptr_t> Blocks::resize(Span& span, const Request& request) {
  ALLOCATOR_ASSERT(span.size_class == kUncached);
  const Result<Range*> resized =
      heap_.resize(span.range, span.uncached_size, {request.size, request.alignment, Effort::grow});
  if (!resized) return resized.refusal();
  enter(span, nullptr);
  span.range = *resized;
  span.address = span.range->address;
  span.uncached_size = request.size;
  enter(span, &span);
  return span.address;
}

/// The caller has reserved a node, so that this cannot fail after the range has been taken.
Span* Blocks::make_span(Range* range, unsigned size_class) noexcept {
  Span* span = spans_.make();
  span->arena = arena_;
  span->address = range->address;
  span->size_class = size_class;
  span->range = range;
  return span;
}

Result<Span*> Blocks::add_slab(unsigned size_class, Effort effort, unsigned shard) {
  // One record more, never live, stands for the bytes that are left over at the end.
  const uint32_t count = slot_count(size_class) + 1;
  std::unique_ptr<void, decltype(&std::free)> records(
      std::aligned_alloc(64, align_up(count * sizeof(Record), 64)), &std::free);
  if (records == nullptr) throw std::bad_alloc();

  spans_.reserve(1);
  const Result<PlacedRange> placed = heap_.take({kSlabSize, kSlabSize, effort}, Zone::fine);
  if (!placed) return placed.refusal();
  Span* slab = make_span(placed->range, size_class);
  slab->records = static_cast<Record*>(records.release());
  for (uint32_t i = 0; i < count; ++i) slab->records[i] = Record::free(i + 1);
  slab->slot_size = static_cast<uint32_t>(class_size(size_class));
  slab->reciprocal = UINT32_MAX / slab->slot_size + 1;
  slab->shard = shard;
  link(slab);
  enter(*slab, slab);
  return slab;
}

void Blocks::end_span(Span* span) noexcept {
  enter(*span, nullptr);
  heap_.give_back(span->range);
  spans_.recycle(span);
}

void Blocks::link(Span* slab) noexcept {
  Span*& first = open_slabs_[slab->shard][slab->size_class];
  slab->previous = nullptr;
  slab->next = first;
  if (first != nullptr) first->previous = slab;
  first = slab;
}

void Blocks::unlink(Span* slab) noexcept {
  Span*& first = open_slabs_[slab->shard][slab->size_class];
  (slab->previous != nullptr ? slab->previous->next : first) = slab->next;
  if (slab->next != nullptr) slab->next->previous = slab->previous;
}

}  // namespace allocator::core
