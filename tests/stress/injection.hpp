// Makes the library's calls of the system and of malloc fail on demand.
#pragma once

#include <pthread.h>

#include <cstddef>
#include <string_view>

namespace injection {

/// What a failed call leaves of the mapping that it was to replace. Linux can do all three.
enum class Target { untouched, unmapped, taken_by_another_thread };

struct Plan {
  /// A function's name, or "any". Every way to get heap memory counts as "malloc".
  std::string_view call;
  /// Whether all later calls fail too.
  bool persists = false;
  Target target = Target::untouched;
};

/// The first call is number 1.
void fail_at(size_t number, const Plan& plan);
/// Returns how many calls failed.
size_t stop();
bool taken_targets_are_intact();

}  // namespace injection

extern "C" int __real_pthread_create(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
