// Just enough to name tests and check conditions: pytest runs each in a process of its own.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

/// Shortens a long test, since a sanitizer makes it some ten times slower.
constexpr unsigned scaled(unsigned count, unsigned divisor = 10) {
  return kIsSanitized ? (count + divisor - 1) / divisor : count;
}

inline std::map<std::string, void (*)()>& all_tests() {
  static std::map<std::string, void (*)()> tests;
  return tests;
}

#define TEST(name)                                                              \
  static void name();                                                           \
  static const bool name##_is_listed = all_tests().emplace(#name, name).second; \
  static void name()

#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::abort();                                                                  \
    }                                                                                \
  } while (false)

/// The message of the exception that `action` must throw.
template <typename Exception, typename Action>
std::string thrown_by(Action action) {
  try {
    action();
  } catch (const Exception& error) {
    return error.what();
  }
  CHECK(!"an exception");
  return "";
}

inline bool contains(const std::string& text, const char* part) {
  return text.find(part) != text.npos;
}
