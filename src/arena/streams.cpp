#include "arena/streams.hpp"

namespace allocator::core {
namespace {

constexpr StreamId kFirstUnknownId = UINT64_MAX - kClientNames.size();

/// Beyond this many, a new mark replaces the last.
constexpr size_t kMostMarks = 64;

}  // namespace

Streams::~Streams() {
  pass(*whole_device_, UINT64_MAX);
  for (const auto& [id, lane] : lanes_) pass(*lane, UINT64_MAX);
}

LanePointer Streams::sight(Stream stream, Client client) {
  const bool unknown = stream == ALLOCATOR_STREAM_UNKNOWN;
  const StreamId real_id = backend_.identify(unknown ? ALLOCATOR_STREAM_DEFAULT : stream);
  const StreamId id = unknown ? kFirstUnknownId + static_cast<StreamId>(client) : real_id;
  if (recent_ == nullptr || recent_->id != id) {
    auto found = lanes_.find(id);
    if (found == lanes_.end()) {
      if (!unknown) backend_.check_stream(stream);
      forget_idle_lanes();
      found = lanes_.emplace(id, std::make_shared<Lane>(id)).first;
    }
    recent_ = found->second;
  }
  if (recent_->is_wanted && !unknown && !backend_.is_capturing(stream)) mark(*recent_, stream);
  return recent_;
}

void Streams::mark(Lane& lane, Stream stream) {
  if (lane.marks.size() >= kMostMarks / 2) poll(lane);
  add_mark(lane, backend_.record(stream));
  lane.is_wanted = false;
}

bool Streams::has_passed(const Use& use) {
  if (is_known_passed(use)) return true;
  cover(use);
  for (Lane* lane : {use.lane.get(), whole_device_.get()}) {
    if (lane->polled != round_) poll(*lane);
    lane->polled = round_;
  }
  return is_known_passed(use);
}

void Streams::wait_for(const Use& use, Stream stream) {
  if (is_known_passed(use)) return;
  Lane* lane = cover(use);
  if (lane == nullptr) return synchronize();
  const auto is_late_enough = [&](const Lane::Mark& mark) { return mark.tick >= use.tick; };
  const Lane::Mark mark = *std::find_if(lane->marks.begin(), lane->marks.end(), is_late_enough);
  backend_.make_wait(stream, mark.event);
  if (stream == kHost) pass(*lane, mark.tick);
}

void Streams::synchronize() {
  backend_.synchronize(ALLOCATOR_STREAM_UNKNOWN);
  pass(*whole_device_, now());
  for (const auto& [id, lane] : lanes_) pass(*lane, clock_);
}

Lane* Streams::cover(const Use& use) {
  Lane& lane = *use.lane;
  if (!is_marked(lane, use.tick) && lane.id == kDefaultStreamId)
    mark(lane, ALLOCATOR_STREAM_DEFAULT);
  if (is_marked(lane, use.tick)) return &lane;
  lane.is_wanted = true;
  if (!is_marked(*whole_device_, use.tick)) add_mark(*whole_device_, backend_.record_all());
  return is_marked(*whole_device_, use.tick) ? whole_device_.get() : nullptr;
}

void Streams::add_mark(Lane& lane, Event event) {
  if (event == nullptr) return;
  if (lane.marks.size() == kMostMarks) {
    backend_.discard(lane.marks.back().event);
    lane.marks.pop_back();
  }
  lane.marks.push_back({now(), event});
  lane.polled = 0;
}

void Streams::poll(Lane& lane) {
  while (!lane.marks.empty() && backend_.has_passed(lane.marks.front().event))
    pass(lane, lane.marks.front().tick);
}

void Streams::pass(Lane& lane, Tick tick) noexcept {
  lane.passed = std::max(lane.passed, tick);
  for (; !lane.marks.empty() && lane.marks.front().tick <= tick; lane.marks.pop_front())
    backend_.discard(lane.marks.front().event);
}

/// Those that no block refers to, each time their number has doubled.
void Streams::forget_idle_lanes() noexcept {
  if (lanes_.size() < lanes_before_forgetting_) return;
  for (auto entry = lanes_.begin(); entry != lanes_.end();) {
    const bool idle = entry->second.use_count() == 1;
    if (idle) pass(*entry->second, UINT64_MAX);
    entry = idle ? lanes_.erase(entry) : std::next(entry);
  }
  lanes_before_forgetting_ = 2 * lanes_.size() + 32;
}

}  // namespace allocator::core
