// An arena's life, settings, statistics, and the return of idle memory.
#include <cstdio>

#include "arena/arena.hpp"
#include "arena/registry.hpp"
#include "base/error.hpp"

namespace allocator::core {
namespace {

double checked_delay(double seconds) {
  if (!(seconds >= 0)) reject("the idle delay must be zero or more seconds");
  return seconds;
}

}  // namespace

Arena::Arena(Device device, const allocator_arena_options& options,
             std::unique_ptr<Backend> backend, Interval given)
    : device_(device),
      backend_(std::move(backend)),
      debug_(options.debug != 0),
      caching_(!debug_ && ThreadCaches::are_supported()),
      heap_(*backend_, given),
      blocks_(this, heap_),
      idle_delay_(checked_delay(options.idle_delay)) {
  heap_.pages().set_limit(std::min<size_t>(options.limit, heap_.pages().limit()));
  heap_.pages().set_huge_pages(options.huge_pages != 0);
  if (backend_->capabilities().placement != Placement::host_pages) {
    ordered_ = std::make_unique<OrderedBlocks>(*backend_, heap_, lock_);
    empty_block_ = uintptr_t{1} << 62;  // other people's addresses may be small
    caching_ = false;
    idle_delay_ = INFINITY;
  } else if (debug_) {
    debugger_ = std::make_unique<Debugger>(blocks_, faults_);
  }
}

Arena* Arena::create(Device device, const allocator_arena_options& options,
                     std::unique_ptr<Backend> backend, Interval given) {
  return Registry::instance().adopt(
      std::unique_ptr<Arena>(new Arena(device, options, std::move(backend), given)));
}

void Arena::release() noexcept {
  if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) Registry::instance().close(this);
}

allocator_arena_options Arena::options() {
  const std::lock_guard<Lock> guard(lock_);
  const Pages& pages = heap_.pages();
  return {sizeof(allocator_arena_options),
          pages.limit(),
          idle_delay_,
          pages.huge_pages(),
          debug_,
          backend_->capabilities().placement == Placement::whole_regions ? ALLOCATOR_SWITCH_OFF
                                                                         : ALLOCATOR_SWITCH_ON};
}

void Arena::set_limit(size_t limit) {
  const std::lock_guard<Lock> guard(lock_);
  Pages& pages = heap_.pages();
  if (pages.reserved_bytes() > limit) release_all_idle();
  if (pages.reserved_bytes() > limit) {
    throw Error(ALLOCATOR_OUT_OF_MEMORY,
                device_name(device_) + " cannot lower its limit to " + format_size(limit) + ": " +
                    format_size(static_cast<size_t>(ledger_.live_bytes())) + " live, " +
                    format_size(pages.reserved_bytes()) + " reserved");
  }
  pages.set_limit(limit);
}

void Arena::set_idle_delay(double seconds) {
  const Call call(*this);
  if (ordered_ != nullptr && std::isfinite(seconds))
    reject("this arena gives idle memory back only when it is trimmed or runs out");
  idle_delay_ = checked_delay(seconds);
  tended_ = false;  // so that the registry is told, and plans anew
}

void Arena::set_huge_pages(bool enabled) {
  const std::lock_guard<Lock> guard(lock_);
  heap_.pages().set_huge_pages(enabled);
}

size_t Arena::trim() noexcept {
  const std::lock_guard<Lock> guard(lock_);
  const size_t before = heap_.pages().reserved_bytes();
  release_all_idle();
  return before - heap_.pages().reserved_bytes();
}

void Arena::check(bool leaks) {
  const std::lock_guard<Lock> guard(lock_);
  if (debugger_ != nullptr) debugger_->inspect_all();
  std::string messages = faults_.take_messages();
  if (leaks) messages += describe_leaks();
  if (messages.empty()) return;
  messages.pop_back();
  throw Error(ALLOCATOR_MISUSE, messages);
}

allocator_stats Arena::stats() noexcept {
  const std::lock_guard<Lock> guard(lock_);
  settle_ledger();
  const Pages& pages = heap_.pages();
  allocator_stats stats{};
  stats.live_bytes = static_cast<uint64_t>(ledger_.live_bytes());
  stats.reserved_bytes = pages.reserved_bytes();
  stats.peak_reserved_bytes = pages.peak_reserved_bytes();
  stats.peak_live_bytes =
      std::min(static_cast<uint64_t>(ledger_.peak_bytes()), stats.peak_reserved_bytes);
  stats.allocations = ledger_.total().allocations;
  stats.frees = ledger_.total().frees;
  stats.failures = failures_;
  stats.faults = faults_.count();
  stats.moved_bytes = pages.moved_bytes();
  stats.released_bytes = pages.released_bytes();
  return stats;
}

Usage Arena::usage(Client client) noexcept {
  const std::lock_guard<Lock> guard(lock_);
  settle_ledger();
  return ledger_.usage(client);
}

void Arena::reset_peaks() noexcept {
  const std::lock_guard<Lock> guard(lock_);
  settle_ledger();
  ledger_.reset_peak();
  heap_.pages().reset_peak();
}

void Arena::add_observer(Observer* observer) {
  const std::lock_guard<Lock> guard(lock_);
  observers_.push_back(observer);
  drain_caches();
}

void Arena::remove_observer(Observer* observer) noexcept {
  const std::lock_guard<Lock> guard(lock_);
  observers_.erase(std::find(observers_.begin(), observers_.end(), observer));
}

void Arena::drain(ThreadCache& cache) noexcept {
  ledger_.absorb(cache.ledger());
  cache.drain(blocks_);
}

void Arena::drain_caches() noexcept {
  caches_.pause(this);
  for (ThreadCache* cache : caches_) drain(*cache);
  caches_.resume();
  has_cached_ = false;
}

void Arena::settle_ledger() noexcept {
  caches_.pause(this);
  for (ThreadCache* cache : caches_) ledger_.absorb(cache->ledger());
  caches_.resume();
}

void Arena::release_all_idle() noexcept {
  if (ordered_ != nullptr) return ordered_->release_idle();
  drain_caches();
  if (debugger_ != nullptr) debugger_->hold_at_most(0);
  heap_.release_idle(false);
  heap_.hollow_out(false);
  unsettled_rounds_ = 0;
}

/// Whether enough is stranded in used pages to be worth breaking them up for, unasked.
bool Arena::is_fragmented() noexcept {
  const size_t used = heap_.pages().reserved_bytes() - heap_.pages().idle_bytes();
  const auto live = static_cast<size_t>(std::max<int64_t>(ledger_.live_bytes(), 0));
  return used > live + live / 4 + 16 * MiB;
}

std::string Arena::describe_leaks() {
  settle_ledger();
  const uint64_t count = ledger_.live_blocks();
  if (count == 0) return "";
  return "leak: " + format_size(static_cast<size_t>(ledger_.live_bytes())) + " still live in " +
         std::to_string(count) + (count == 1 ? " block" : " blocks") +
         (debugger_ != nullptr ? debugger_->describe_live() : "") + "\n";
}

/// Each round releases the pages that have been idle since the one before, so rounds come twice in
/// a delay. Returns when the next is due: never, if nothing is idle.
double Arena::tend(double now) noexcept {
  const std::lock_guard<Lock> guard(lock_);
  if (!tended_) return INFINITY;
  const double period = std::max(idle_delay_ / 2, 0.001);
  if (now >= last_tended_ + period) {
    last_tended_ = now;
    drain_caches();
    if (is_fragmented()) heap_.hollow_out(true);
    heap_.release_idle(true);
    unsettled_rounds_ = std::max(unsettled_rounds_ - 1, 0);
    tended_ = unsettled_rounds_ != 0 || heap_.pages().idle_bytes() != 0;
  }
  return tended_ ? last_tended_ + period : INFINITY;
}

/// Ends the cache of a thread that is exiting.
void Arena::retire(ThreadCache& cache) noexcept {
  const std::lock_guard<Lock> guard(lock_);
  drain(cache);
  caches_.remove(&cache);
}

/// Blocks that are still live are freed under the lock from here on, so the last can end the arena.
/// False if some cache could not be reached, so that nobody can tell which block is the last.
bool Arena::close() noexcept {
  const std::lock_guard<Lock> guard(lock_);
  caches_.pause(this);
  for (ThreadCache* cache : caches_) drain(*cache);
  const bool reached_all = caches_.are_all_paused();
  caches_.disown();
  caching_ = false;
  return reached_all;
}

/// Idle pages are released rather than shared: neither process could reuse them without a copy, and
/// the parent of a pre-fork server may never call again to give them back.
void Arena::before_fork() noexcept {
  lock_.lock();
  if (ordered_ != nullptr) return;
  caches_.pause(this);
  for (ThreadCache* cache : caches_) drain(*cache);
  if (is_fragmented()) heap_.hollow_out(false);
  has_cached_ = tended_ = false;
  unsettled_rounds_ = 0;
  heap_.release_idle(false);
  heap_.pages().mark_shared();
}

void Arena::after_fork(bool in_child) noexcept {
  if (in_child) {
    caches_.delete_others(this);
    for (Observer* observer : observers_) observer->forked();
  }
  caches_.resume();
  lock_.unlock();
}

void Arena::report_at_exit(bool leaks) noexcept {
  if (!debug_) return;
  const std::lock_guard<Lock> guard(lock_);
  if (debugger_ != nullptr) debugger_->inspect_all();
  if (leaks && ledger_.live_blocks() != 0) {
    faults_.report([&] {
      const std::string lines = describe_leaks();
      return lines.substr(0, lines.size() - 1);
    });
  }
  faults_.print_unshown();
}

}  // namespace allocator::core
