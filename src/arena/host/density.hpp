#pragma once

#include <atomic>
#include <cstdint>
#include <unordered_map>

#include "arena/common/request.hpp"

namespace allocator::core {

/// glibc maps every block of this size afresh and unmaps it when it is freed, so programs can count
/// on fresh pages for it. It recycles the pages of smaller blocks.
constexpr size_t kAlwaysFresh = 32 * MiB;

/// How much of a block was written.
enum class Density {
  unknown,  ///< Nobody has looked.
  sparse,   ///< Less than half.
  partial,
  dense,  ///< Seven eighths or more.
};

/// On what grounds a block has its pages.
enum class Trust : uint8_t {
  probe,     ///< It has small pages, and is measured when it is freed.
  credit,    ///< It has huge pages, which its kind has earned.
  borrowed,  ///< It has huge pages without credit, because its kind keeps its blocks only briefly.
};

/// Asks the kernel which pages are resident. Reading untouched zeros makes them look resident, so
/// for a `zeroed` block it also reads a sample of the contents; that block must not be live.
Density measure_density(Interval block, bool zeroed) noexcept;

/// Decides which blocks get huge pages, and pages that are resident already.
///
/// Those are fast, but they count in full even if the block is barely written. So requests are
/// grouped into kinds, and a kind must earn them. Its first blocks are probes, on fresh small
/// pages. A probe that turns out dense when it is freed earns its size as credit, and a block that
/// the credit covers is trusted. So a kind never holds more resident pages on trust than it has
/// really filled. Not thread-safe.
class DensityTracker {
 public:
  struct Kind {
    /// What it may still take on trust. A block may overdraw it by a quarter of its size.
    int64_t credit = 0;
    size_t live = 0;
    size_t peak = 0;
    /// Whether any of its blocks has been freed.
    bool has_freed = false;
    bool is_zeroed = false;
    /// The frees that no new block has made up for. A long run of them is the end of a batch.
    uint32_t unmatched_frees = 0;

    // The fields below are for kinds whose blocks have at least kAlwaysFresh bytes.
    bool is_large = false;
    bool was_trusted = false;
    /// How often it has needed a probe again after it was trusted.
    uint8_t shortfalls = 0;
    uint8_t probes_due = 0;
    /// A live probe that has not been seen dense.
    Interval suspect;
  };

  /// Gives a number for the place in the program from which this thread is calling.
  using CallSite = uintptr_t (*)();
  static void find_call_sites_with(CallSite function) noexcept { call_site_ = function; }

  /// The requests of a kind have one client, one call site if that is known, and similar sizes.
  Kind& kind_of(const Request& request);

  /// Whether the kind's next block of `size` may be trusted. It changes no credit.
  static bool may_trust(Kind& kind, size_t size) noexcept;
  /// The same for a trusted block that is to grow by `added` to `size`.
  static bool may_grow(const Kind& kind, size_t added, size_t size) noexcept;

  /// Whether a block of `size` looks like a temporary. If it is, idle huge pages serve it best even
  /// if it is sparse: it gives them back before others need them, as it would in glibc's heap.
  static bool may_borrow(const Kind& kind, size_t size) noexcept;
  /// Whether glibc would recycle a block for these zeros, and make it resident to clear it.
  static bool would_glibc_clear(const Kind& kind, size_t size) noexcept;

  static void count_take(Kind& kind, Interval block, Trust trust) noexcept;
  /// `density` is unknown unless the block is a probe.
  static void count_give_back(Kind& kind, Interval block, Trust trust, Density density) noexcept;

 private:
  static inline std::atomic<CallSite> call_site_{nullptr};
  std::unordered_map<uint64_t, Kind> kinds_;
  /// This cache saves most requests the division that the map needs.
  struct Recent {
    uint64_t key;
    Kind* kind;
  } recent_[64] = {};
};

}  // namespace allocator::core
