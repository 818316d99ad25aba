#include "arena/stream/timelines.hpp"

namespace allocator::core {
namespace {

constexpr StreamId kFirstUnknownId = UINT64_MAX - kMostClients;

/// Beyond this many on one timeline, a new event replaces the last.
constexpr size_t kMostEvents = 64;

}  // namespace

SharedTimeline Timelines::of(Stream stream, Client client) {
  const bool unknown = stream == ALLOCATOR_STREAM_UNKNOWN;
  if (!unknown) backend_.refuse_capture(stream);
  const StreamId real_id = backend_.identify(unknown ? ALLOCATOR_STREAM_DEFAULT : stream);
  const StreamId id = unknown ? kFirstUnknownId + static_cast<StreamId>(client) : real_id;
  if (recent_ == nullptr || recent_->id != id) {
    auto found = by_id_.find(id);
    if (found == by_id_.end()) {
      if (!unknown) backend_.check_stream(stream);
      forget_unused();
      found = by_id_.emplace(id, std::make_shared<Timeline>(id)).first;
    }
    recent_ = found->second;
  }
  if (recent_->needs_event && !unknown) record_event(*recent_, stream);
  return recent_;
}

void Timelines::record_event(Timeline& timeline, Stream stream) {
  if (timeline.events.size() >= kMostEvents / 2) poll(timeline);
  add_event(timeline, backend_.record(stream));
  timeline.needs_event = false;
}

bool Timelines::has_passed(const Use& use) {
  if (is_known_passed(use)) return true;
  cover(use);
  for (Timeline* timeline : {use.timeline.get(), whole_device_.get()}) {
    if (timeline->polled != round_) poll(*timeline);
    timeline->polled = round_;
  }
  return is_known_passed(use);
}

void Timelines::wait_for(const Use& use, Stream stream) {
  if (is_known_passed(use)) return;
  Timeline* timeline = cover(use);
  if (timeline == nullptr) return synchronize();
  const Timeline::RecordedEvent event =
      *std::find_if(timeline->events.begin(), timeline->events.end(),
                    [&](const auto& recorded) { return recorded.tick >= use.tick; });
  {
    const Unlocked waiting(lock_);
    backend_.make_wait(stream, event.handle.get());
  }
  if (stream == ALLOCATOR_STREAM_HOST) pass(*timeline, event.tick);
}

void Timelines::synchronize() {
  const Tick start = now();
  {
    const Unlocked waiting(lock_);
    backend_.synchronize(ALLOCATOR_STREAM_ALL);
  }
  pass(*whole_device_, start);
  for (const auto& [id, timeline] : by_id_) pass(*timeline, start);
}

Timeline* Timelines::cover(const Use& use) {
  ALLOCATOR_ASSERT(use.tick <= clock_);
  Timeline& own = *use.timeline;
  if (!has_event_after(own, use.tick) && own.id == kDefaultStreamId)
    record_event(own, ALLOCATOR_STREAM_DEFAULT);
  if (has_event_after(own, use.tick)) return &own;
  own.needs_event = true;
  if (!has_event_after(*whole_device_, use.tick)) add_event(*whole_device_, backend_.record_all());
  return has_event_after(*whole_device_, use.tick) ? whole_device_.get() : nullptr;
}

void Timelines::add_event(Timeline& timeline, Event event) {
  if (event == nullptr) return;
  std::shared_ptr<void> handle(event, [&backend = backend_](Event old) { backend.discard(old); });
  if (timeline.events.size() == kMostEvents) timeline.events.pop_back();
  timeline.events.push_back({now(), std::move(handle)});
  timeline.polled = 0;
}

void Timelines::poll(Timeline& timeline) {
  while (!timeline.events.empty() && backend_.has_passed(timeline.events.front().handle.get()))
    pass(timeline, timeline.events.front().tick);
}

void Timelines::pass(Timeline& timeline, Tick tick) noexcept {
  timeline.passed = std::max(timeline.passed, tick);
  while (!timeline.events.empty() && timeline.events.front().tick <= tick)
    timeline.events.pop_front();
}

/// Drops the timelines that no block or pool refers to, each time their number has doubled.
void Timelines::forget_unused() noexcept {
  if (by_id_.size() < count_before_forgetting_) return;
  for (auto entry = by_id_.begin(); entry != by_id_.end();) {
    entry = entry->second.use_count() == 1 ? by_id_.erase(entry) : std::next(entry);
  }
  count_before_forgetting_ = 2 * by_id_.size() + 32;
}

}  // namespace allocator::core
