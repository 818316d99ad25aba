#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "allocator/allocator.h"
#include "harness.hpp"

/// The fuzzer's bytes, read as choices. Past their end every choice is the first.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

  bool has_more() const { return next_ != end_; }
  uint8_t byte() { return has_more() ? *next_++ : 0; }
  size_t below(size_t count) { return byte() % count; }

  template <typename T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

 private:
  const uint8_t* next_;
  const uint8_t* const end_;
};

inline bool error_says(const char* words) {
  return std::strstr(allocator_last_error(), words) != nullptr;
}

inline bool is_refused(allocator_status status, const char* words) {
  return status == ALLOCATOR_INVALID_ARGUMENT && error_says(words);
}
