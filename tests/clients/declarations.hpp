// Compares a hand-written declaration with a vendor's, as far as the machine can tell them apart.
#pragma once

#include <cstddef>
#include <type_traits>

template <typename T, typename = void>
constexpr size_t kSize = 0;
template <typename T>
constexpr size_t kSize<T, std::enable_if_t<std::is_object_v<T>, std::void_t<decltype(sizeof(T))>>> =
    sizeof(T);

/// Our declaration may omit the end of a structure, or the type that a pointer points to.
template <typename Ours, typename Theirs>
constexpr bool passes_for() {
  if constexpr (std::is_pointer_v<Ours>) {
    using Our = std::remove_pointer_t<Ours>;
    using Their = std::remove_pointer_t<Theirs>;
    if (std::is_void_v<Our> || (std::is_pointer_v<Theirs> && kSize<Their> == 0)) {
      return sizeof(Ours) == sizeof(Theirs);
    }
    return std::is_pointer_v<Theirs> &&
           (std::is_class_v<Our> ? kSize<Our> <= kSize<Their> : kSize<Our> == kSize<Their>);
  }
  return sizeof(Ours) == sizeof(Theirs) &&
         std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}

template <typename Ours>
struct Declared;

template <typename Result, typename... Ours>
struct Declared<Result(Ours...)> {
  template <typename TheirResult, typename... Theirs>
  static constexpr bool matches(TheirResult (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) == sizeof...(Theirs)) {
      return passes_for<Result, TheirResult>() && (passes_for<Ours, Theirs>() && ...);
    }
    return false;
  }
};

#define QUOTED(name) #name
#define SPELLED(name) QUOTED(name)
