#include "simulator/scheduler.hpp"

#include "base/size.hpp"
#include "simulator/status.hpp"

namespace allocator::simulator {
namespace {

/// Real queues are finite too. This keeps a program that never waits from filling the memory.
constexpr size_t kQueueDepth = 1024;
constexpr size_t kHeldBytesPerSlot = 256 * core::KiB;
constexpr unsigned kRefusals = 3;

thread_local bool in_host_function = false;

}  // namespace

size_t Scheduler::add_lane() {
  lanes_.push_back(std::make_unique<Lane>());
  return lanes_.size() - 1;
}

void Scheduler::set_stalled(size_t lane, bool stalled) { lanes_[lane]->stalled = stalled; }

void Scheduler::push(size_t index, Clock after, std::function<void()> action, size_t held_bytes) {
  Lane& lane = *lanes_[index];
  lane.queue.push_back(
      {std::move(after), std::move(action), ++serial_, 1 + held_bytes / kHeldBytesPerSlot});
  lane.weight += lane.queue.back().weight;
  while (lane.weight > kQueueDepth && !lane.stalled && !lane.queue.empty()) {
    Clock oldest = lane.queue.front().after;
    oldest.advance(index);
    if (!step(&oldest, false)) break;
  }
  proceed();
}

void Scheduler::proceed() {
  if (schedule_ == Schedule::kLazy) return;
  while ((schedule_ == Schedule::kEager || random_() % 5 < 2) && step(nullptr, false)) {
  }
}

bool Scheduler::poll(const Clock& target) {
  if (executed_.covers(target)) return true;
  proceed();
  // Counted by lane, not by event, or a loop that records anew before each query would never end.
  bool due = false;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    if (executed_[i] < target[i] && ++lanes_[i]->refusals > kRefusals) due = true;
  }
  while (due && step(&target, false)) {
  }
  return executed_.covers(target);
}

void Scheduler::finish(const Clock& target) {
  while (!executed_.covers(target)) {
    require(!in_host_function, "queued work cannot wait for the device", kNotPermitted);
    if (step(&target, true)) continue;
    ++threads_away_;
    changed_.wait(mutex_);
    if (--threads_away_ == 0) changed_.notify_all();
  }
  proceed();
}

void Scheduler::call_out(const std::function<void()>& function) {
  ++threads_away_;
  in_host_function = true;
  mutex_.unlock();
  function();
  mutex_.lock();
  in_host_function = false;
  --threads_away_;
  changed_.notify_all();
}

void Scheduler::wait_for_callers() {
  changed_.wait(mutex_, [&] { return threads_away_ == 0; });
}

bool Scheduler::step(const Clock* target, bool despite_stalls) {
  if (in_host_function) return false;
  size_t chosen = 0;
  uint64_t best = 0;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    const Lane& lane = *lanes_[i];
    if (lane.queue.empty() || lane.running || (lane.stalled && !despite_stalls)) continue;
    if (target && executed_[i] >= (*target)[i]) continue;
    if (!executed_.covers(lane.queue.front().after)) continue;
    // The newest first: the order least like the one that the program was written in.
    const uint64_t rank =
        schedule_ == Schedule::kSeeded ? random_() | 1 : lane.queue.front().serial;
    if (rank > best) best = rank, chosen = i;
  }
  if (best == 0) return false;

  Lane& lane = *lanes_[chosen];
  const Work work = std::move(lane.queue.front());
  lane.queue.pop_front();
  lane.weight -= work.weight;
  lane.refusals = 0;
  lane.running = true;
  if (work.action) work.action();
  lane.running = false;
  executed_.advance(chosen);
  return true;
}

}  // namespace allocator::simulator
