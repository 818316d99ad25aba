#include "arena/blocks.hpp"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#include "arena/address_map.hpp"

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

Slot Blocks::take(Request& request, unsigned shard) {
  const unsigned size_class = class_for(request.size, request.alignment);
  if (size_class < kSmallClasses) {
    const unsigned shards = request.effort == Effort::squeeze ? kShards : 1;
    for (unsigned i = 0; i < shards; ++i) {
      const Slot slot = take_spare(size_class, (shard + i) % kShards);
      if (slot.record != nullptr) return slot;
    }
    return add_slab(request, size_class, shard) ? take_spare(size_class, shard) : Slot{};
  }

  // At the limit, rounding up to a class could refuse what fits.
  const bool exact = size_class == kUncached || request.effort == Effort::squeeze;
  Request range = request;
  range.size = exact ? std::max(request.size, AddressMap::kCell) : class_size(size_class);
  const Zone zone = heap_.zone_for(range.size, request.effort);
  Span* span = make_span(range, zone, exact ? kUncached : size_class);
  request.refusal = range.refusal;
  request.zeros = range.zeros;
  if (span == nullptr) return {};
  span->uncached_size = request.size;
  span->records = &span->only_record;
  enter(*span, span);
  return {span->address, span->records};
}

Slot Blocks::take_spare(unsigned size_class, unsigned shard) noexcept {
  Span* slab = open_slabs_[shard][size_class];
  if (slab == nullptr) return {};
  const uint32_t index = slab->first_free;
  slab->first_free = slab->records[index].next_free();
  if (++slab->taken == slot_count(size_class)) unlink(slab);
  return {slab->address + size_t{index} * slab->slot_size, &slab->records[index]};
}

void Blocks::give_back(uintptr_t address) noexcept {
  Span* span = AddressMap::find(address);
  if (!span->is_slab()) return end_span(span);

  Record* record;
  span->find_record(address, record);
  *record = Record::free(span->first_free);
  span->first_free = static_cast<uint32_t>(record - span->records);
  if (span->taken-- == slot_count(span->size_class)) link(span);
  if (span->taken != 0) return;
  unlink(span);
  std::free(span->records);
  end_span(span);
}

bool Blocks::resize(Span& span, Request& request) {
  if (!heap_.resize(span.range, request)) {
    Range* moved = heap_.relocate(span.range, span.uncached_size, request);
    if (moved == nullptr) return false;
    enter(span, nullptr);
    span.range = moved;
    span.address = moved->address;
    enter(span, &span);
  }
  span.uncached_size = request.size;
  return true;
}

Span* Blocks::make_span(Request& request, Zone zone, unsigned size_class) {
  spans_.reserve(1);
  Range* range = heap_.take(request, zone);
  if (range == nullptr) return nullptr;
  Span* span = spans_.make();
  span->arena = arena_;
  span->address = range->address;
  span->size_class = size_class;
  span->range = range;
  return span;
}

bool Blocks::add_slab(Request& request, unsigned size_class, unsigned shard) {
  // One record more, never live, stands for the bytes that are left over at the end.
  const uint32_t count = slot_count(size_class) + 1;
  std::unique_ptr<void, decltype(&std::free)> records(
      std::aligned_alloc(64, align_up(count * sizeof(Record), 64)), &std::free);
  if (records == nullptr) throw std::bad_alloc();

  Request range{kSlabSize, kSlabSize, request.stream, false, request.effort};
  Span* slab = make_span(range, Zone::fine, size_class);
  request.refusal = range.refusal;
  if (slab == nullptr) return false;
  slab->records = static_cast<Record*>(records.release());
  for (uint32_t i = 0; i < count; ++i) slab->records[i] = Record::free(i + 1);
  slab->slot_size = static_cast<uint32_t>(class_size(size_class));
  slab->reciprocal = UINT32_MAX / slab->slot_size + 1;
  slab->shard = shard;
  link(slab);
  enter(*slab, slab);
  return true;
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
