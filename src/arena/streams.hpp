#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <unordered_map>

#include "arena/ledger.hpp"
#include "device/backend.hpp"

namespace allocator::core {

/// A moment in the order of an arena's own calls.
using Tick = uint64_t;

/// How far one stream, or the whole device, is known to have got.
struct Lane {
  struct Mark {
    Tick tick;
    Event event;
  };

  explicit Lane(StreamId id) : id(id) {}

  const StreamId id;
  /// All the work that was queued before this tick has ended.
  Tick passed = 0;
  /// Events that have not been seen to pass, oldest first.
  std::deque<Mark> marks;
  /// Whether someone is waiting for a mark that only a caller with the handle can make.
  bool is_wanted = false;
  /// The round in which its marks were last queried.
  uint64_t polled = 0;
};

using LanePointer = std::shared_ptr<Lane>;

/// The work that was queued on a stream before a tick.
struct Use {
  LanePointer lane;
  Tick tick = 0;
};

/// Learns when queued work has ended, without ever keeping a stream's handle: a stream may be
/// destroyed at any time, so its handle is used only during a call that brought it. The exception
/// is the default stream. Otherwise an event over the whole device stands in, or failing that a
/// synchronisation. Not thread-safe.
class Streams {
 public:
  explicit Streams(Backend& backend) : backend_(backend) {}
  ~Streams();

  /// For a handle that the caller has just passed. Each client has its own lane for unknown
  /// streams.
  LanePointer sight(Stream stream, Client client);
  /// Has an event stand for all the work on it so far, if the backend has events.
  void mark(Lane& lane, Stream stream);
  const LanePointer& whole_device() const noexcept { return whole_device_; }
  Tick now() noexcept { return ++clock_; }

  /// Makes no call to the driver.
  bool is_known_passed(const Use& use) const noexcept {
    return use.lane == nullptr || use.tick <= std::max(use.lane->passed, whole_device_->passed);
  }

  /// Never blocks. Within a round, each lane's events are queried only once.
  bool has_passed(const Use& use);
  void start_round() noexcept { ++round_; }

  /// Holds back `stream`, or with kHost the caller, until the use has passed.
  void wait_for(const Use& use, Stream stream);
  void synchronize();

 private:
  static bool is_marked(const Lane& lane, Tick tick) noexcept {
    return !lane.marks.empty() && lane.marks.back().tick >= tick;
  }
  /// The lane whose marks cover the use, after making one if that can be done; else null.
  Lane* cover(const Use& use);
  void add_mark(Lane& lane, Event event);
  void poll(Lane& lane);
  void pass(Lane& lane, Tick tick) noexcept;
  void forget_idle_lanes() noexcept;

  Backend& backend_;
  Tick clock_ = 0;
  uint64_t round_ = 1;
  const LanePointer whole_device_ = std::make_shared<Lane>(UINT64_MAX);
  LanePointer recent_;
  std::unordered_map<StreamId, LanePointer> lanes_;
  size_t lanes_before_forgetting_ = 0;
};

}  // namespace allocator::core
