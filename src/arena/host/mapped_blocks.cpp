#include "arena/host/mapped_blocks.hpp"

#include <sys/mman.h>

#include "arena/host/address_map.hpp"
#include "arena/host/density.hpp"
#include "base/sanitizers.hpp"
#include "device/host_system.hpp"

namespace allocator::core {
namespace {

/// A block starts this far into its mapping, so that nobody else's memory shares its cell of
/// AddressMap. As much follows it, since vector kernels read a little past the end of their input.
constexpr size_t kPadding = AddressMap::kCell;

size_t mapping_size(size_t size) { return size + 2 * kPadding; }
size_t reserved_size(size_t size) { return align_up(size, host::page_size()); }

}  // namespace

bool MappedBlocks::suits(const Request& request) const noexcept {
  return request.size >= kAlwaysFresh && request.alignment <= 4 * KiB &&
         pages_.are_addresses_scarce() && !asan::is_running();
}

Refusal MappedBlocks::take(Span& span, const Request& request) noexcept {
  if (!pages_.has_room_for(reserved_size(request.size))) return Refusal::limit;
  const size_t size = mapping_size(request.size);
  void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return Refusal::system;
  const uintptr_t address = as_address(mapping) + kPadding;
  if (!AddressMap::prepare({address, address + 1})) {
    munmap(mapping, size);
    return Refusal::system;
  }
  // Advice for all of the mapping keeps it whole, which mremap needs.
  if (request.huge_pages == HugePages::always && pages_.huge_pages())
    backend_.advise({as_address(mapping), as_address(mapping) + size}, true);
  span.address = address;
  span.size_class = kUncached;
  span.uncached_size = request.size;
  pages_.count_mapped(0, reserved_size(request.size));
  return Refusal::none;
}

Refusal MappedBlocks::resize(Span& span, const Request& request) noexcept {
  if (request.size < kAlwaysFresh / 2 || request.alignment > 4 * KiB) return Refusal::would_grow;
  const size_t before = reserved_size(span.uncached_size), after = reserved_size(request.size);
  if (!pages_.has_room_for(saturating_subtract(after, before))) return Refusal::limit;
  // Nothing may fail once the block has moved.
  AddressMap::SpareLeaf spare;
  if (!spare) return Refusal::system;
  void* mapping = mremap(as_pointer(span.address - kPadding), mapping_size(span.uncached_size),
                         mapping_size(request.size), MREMAP_MAYMOVE, nullptr);
  if (mapping == MAP_FAILED) return Refusal::system;
  span.address = as_address(mapping) + kPadding;
  span.uncached_size = request.size;
  spare.use_for(span.address);
  pages_.count_mapped(before, after);
  return Refusal::none;
}

void MappedBlocks::give_back(const Span& span) noexcept {
  const uintptr_t begin = span.address - kPadding;
  const size_t size = mapping_size(span.uncached_size);
  if (munmap(as_pointer(begin), size) != 0) backend_.unmap({begin, begin + size});
  pages_.count_mapped(reserved_size(span.uncached_size), 0);
}

}  // namespace allocator::core
