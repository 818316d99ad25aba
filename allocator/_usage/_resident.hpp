// Reads this process's resident memory from /proc, without calling malloc.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "hooks/hooks.h"

namespace usage {

/// Calls `visit` with the start of each line of a file.
template <typename Visit>
void for_each_line(const char* path, Visit visit) noexcept {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return;
  char chunk[4096], line[160];
  size_t length = 0;
  for (ssize_t count; (count = read(file, chunk, sizeof chunk)) > 0;) {
    for (ssize_t i = 0; i < count; ++i) {
      if (chunk[i] == '\n') {
        line[length] = '\0';
        length = 0;
        visit(line);
      } else if (length + 1 < sizeof line) {
        line[length++] = chunk[i];
      }
    }
  }
  close(file);
}

/// Sets `bytes` if `line` is the one for `name`, such as "VmRSS:  12 kB".
inline void read_field(const char* line, const char* name, uint64_t& bytes) noexcept {
  const size_t length = std::strlen(name);
  if (std::strncmp(line, name, length) == 0) bytes = 1024 * std::atoll(line + length);
}

struct Rss {
  uint64_t now = 0, peak = 0;
};

inline Rss read_rss() noexcept {
  Rss rss;
  for_each_line("/proc/self/status", [&](const char* line) {
    read_field(line, "VmRSS:", rss.now);
    read_field(line, "VmHWM:", rss.peak);
  });
  return rss;
}

/// The resident bytes of the arena's mappings, which leaves out pages that were never written.
inline uint64_t read_arena_rss(allocator_arena* arena) noexcept {
  uint64_t sum = 0;
  bool is_arenas = false;
  for_each_line("/proc/self/smaps", [&](const char* line) {
    char* rest;
    const uint64_t begin = std::strtoull(line, &rest, 16);
    if (*rest == '-')
      is_arenas = allocator_private_has_mapping(arena, begin, std::strtoull(rest + 1, nullptr, 16));
    uint64_t resident = 0;
    if (is_arenas) read_field(line, "Anonymous:", resident);
    sum += resident;
  });
  return sum;
}

}  // namespace usage
