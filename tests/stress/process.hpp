// What the system says of this process. Nothing here allocates, so it works when nothing is left.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "../native/harness.hpp"

/// A figure in kB from a short file, such as "VmSize:" from /proc/self/status.
inline size_t proc_bytes(const char* path, const char* field) {
  char text[8192] = {};
  const int file = open(path, O_RDONLY);
  CHECK(read(file, text, sizeof text - 1) > 0);
  close(file);
  const char* found = std::strstr(text, field);
  CHECK(found != nullptr);
  return std::strtoull(found + std::strlen(field), nullptr, 10) * 1024;
}

inline size_t count_mappings() {
  char text[4096];
  size_t lines = 0;
  const int file = open("/proc/self/maps", O_RDONLY);
  for (ssize_t length; (length = read(file, text, sizeof text)) > 0;) {
    lines += std::count(text, text + length, '\n');
  }
  close(file);
  return lines;
}
