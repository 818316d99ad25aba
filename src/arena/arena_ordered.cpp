// The paths of a block in every arena but the host's own.
#include <new>

#include "arena/arena.hpp"
#include "base/error.hpp"

namespace allocator::core {

uintptr_t Arena::allocate_ordered(Request& request, Client client) {
  if (request.stream == ALLOCATOR_STREAM_OWN) reject("a new block has no stream of its own yet");
  uintptr_t address = 0;
  try {
    address = ordered_->take(request, client);
  } catch (const std::bad_alloc&) {  // of our own tables
    request.refusal = Refusal::system;
  }
  if (address == 0) refuse(request.size, request.refusal);
  ledger_.count_allocation(client, request.size);
  for (Observer* observer : observers_) observer->allocated(address, request, client);
  return address;
}

void Arena::free_ordered(uintptr_t address, Stream stream) noexcept {
  OrderedBlocks::Block* block = ordered_->find(address);
  if (block == nullptr) return report_bad_free(address);
  ledger_.count_free(block->client, block->size);
  for (Observer* observer : observers_) observer->freed(address);
  ordered_->give_back(*block, stream);
}

/// A new block, which `fill(address, stream)` has written.
uintptr_t Arena::allocate_filled(size_t size, size_t alignment, Client client, Stream stream,
                                 const std::function<void(uintptr_t, Stream)>& fill) {
  const uintptr_t address = allocate(size, alignment, client, stream);
  try {
    const bool unknown = stream == ALLOCATOR_STREAM_UNKNOWN;
    fill(address, unknown ? ALLOCATOR_STREAM_DEFAULT : stream);
    if (unknown) backend_->synchronize(stream);
  } catch (...) {
    free(address);
    throw;
  }
  return address;
}

uintptr_t Arena::reallocate_ordered(uintptr_t address, size_t size, size_t alignment, Client client,
                                    Stream stream) {
  if (stream == ALLOCATOR_STREAM_OWN) reject("a reallocation needs a stream");
  size_t kept;
  try {
    const Stream waiter = backend_->capabilities().host_access ? kHost : stream;
    order_after(address, ALLOCATOR_STREAM_OWN, waiter);
    const Call call(*this);
    OrderedBlocks::Block& block = find_ordered(address);
    kept = std::min(size, block.size);
    const size_t room = block.range->size;
    if (size <= room && size > room / 2 && address % alignment == 0) {
      ordered_->record_stream(block, stream);
      ledger_.count_free(block.client, block.size);
      ledger_.count_allocation(block.client, block.size = size);
      tell_resized(address, address, {size, alignment, stream}, block.client);
      return address;
    }
  } catch (const std::bad_alloc&) {
    const Call call(*this);
    refuse(size, Refusal::system);
  }
  const auto copy = [&](uintptr_t to, Stream on) { backend_->copy(to, address, kept, on); };
  // By reference, which takes no heap memory.
  const uintptr_t moved =
      size == 0 ? empty_block_ : allocate_filled(size, alignment, client, stream, std::cref(copy));
  free(address, stream);
  return moved;
}

OrderedBlocks::Block& Arena::find_ordered(uintptr_t address) {
  OrderedBlocks::Block* block = ordered_->find(address);
  if (block == nullptr) reject(format_address(address) + " is not a live block of this arena");
  return *block;
}

void Arena::record_stream(uintptr_t address, Stream stream) {
  if (ordered_ == nullptr || address == empty_block_) return;
  const std::lock_guard<Lock> guard(lock_);
  ordered_->record_stream(find_ordered(address), stream);
}

void Arena::record_work(uintptr_t address, Stream stream) {
  if (ordered_ == nullptr || address == empty_block_) return;
  const std::lock_guard<Lock> guard(lock_);
  ordered_->record_work(find_ordered(address), stream);
}

void Arena::order_after(uintptr_t address, Stream own, Stream stream) {
  if (ordered_ == nullptr || address == empty_block_) return;
  const std::lock_guard<Lock> guard(lock_);
  ordered_->order_after(find_ordered(address), own, stream);
}

bool Arena::has_block(uintptr_t address) noexcept {
  const std::lock_guard<Lock> guard(lock_);
  return ordered_ != nullptr && ordered_->find(address) != nullptr;
}

}  // namespace allocator::core
