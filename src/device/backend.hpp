#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/size.hpp"
#include "device/device.hpp"

namespace allocator::core {

/// The unit in which pages move, and the alignment of every reservation.
constexpr size_t kHugePage = 2 * MiB;

using Stream = allocator_stream;

/// A point in a stream's work. Null is one that has already passed.
using Event = void*;

/// What is left after a call that replaces a mapping.
enum class Remap {
  done,
  refused,  ///< nothing happened that the arena must know of
  lost,     ///< the target addresses may be someone else's now; never touch them again
};

struct Capabilities {
  /// The least that can be mapped and unmapped: a power of two from 64 KiB to kHugePage.
  size_t fine_page = 64 * KiB;
  bool huge_pages = false;
  /// How many pages the process may have away from the addresses that they were mapped at.
  /// Zero where pages must not move, as in pinned memory.
  size_t max_displaced_pages = 0;
  /// Whether spare addresses cost something: under `ulimit -v`, and for memory without virtual
  /// mapping, where reserve() allocates. Reservations are then sized to the request.
  bool scarce_addresses = false;
  /// Beyond this, idle memory is released at once, since others may need its addresses.
  size_t most_idle_bytes = SIZE_MAX;
  /// Whether a part of a huge page can be unmapped, and used again with no call of map().
  bool splits_pages = false;
  /// Whether map() gives zeros.
  bool maps_zeros = false;
};

/// All that differs between kinds of memory. Addresses and pages are separate: a stretch of
/// addresses is reserved, then opened from its start as far as it is needed, and pages are mapped
/// and unmapped within the open part. An arena calls the address and page functions under its own
/// lock, and the others from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Capabilities capabilities() const noexcept = 0;
  virtual size_t memory_bytes() const = 0;

  // Addresses

  /// Returns a multiple of kHugePage, or zero.
  virtual uintptr_t reserve(size_t size) noexcept = 0;
  /// Ends a whole reservation, and with it the pages that are still mapped there.
  virtual void unreserve(Interval addresses) noexcept = 0;
  virtual bool open(Interval addresses) noexcept = 0;
  virtual void advise(Interval addresses, bool huge_pages) noexcept = 0;

  // Pages

  /// Both leave the pages as they were if they fail.
  virtual bool map(Interval addresses) noexcept = 0;
  virtual bool unmap(Interval addresses) noexcept = 0;
  /// Moves one huge page with its bytes, replacing any page at `to`, and leaves `from` unmapped.
  /// Unless that is done, `from` is untouched.
  virtual Remap move(uintptr_t from, uintptr_t to) noexcept = 0;
  /// Makes the system forget that pages were once moved to these unmapped addresses.
  virtual Remap renew(Interval addresses) noexcept = 0;

  // Bytes, in the order of a stream

  virtual void copy(uintptr_t to, uintptr_t from, size_t size, Stream stream) = 0;
  virtual void zero(Interval addresses, Stream stream) = 0;

  // Events. The defaults describe memory on which no work is ever pending.

  /// Names a stream for good. Handles cannot: they are reused, and one differs by thread.
  virtual uint64_t identify(Stream) { return 0; }
  virtual Event record(Stream) { return nullptr; }
  virtual bool has_passed(Event) { return true; }
  /// Holds the stream's later work until the event, without blocking the host.
  virtual void make_wait(Stream, Event) {}
  virtual void synchronize(Event) {}
  virtual void discard(Event) noexcept {}
};

/// Throws an Error with the reason if `device` cannot be served.
std::unique_ptr<Backend> open_backend(Device device);

}  // namespace allocator::core
