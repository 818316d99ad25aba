#pragma once

#include <link.h>

#include "base/size.hpp"

namespace allocator::core {

/// Changes the symbol tables of a library that the dynamic loader has loaded. Failures are thrown.
class LoadedLibrary {
 public:
  /// `handle` is from dlopen.
  explicit LoadedLibrary(void* handle);

  /// All the addresses of the library that has `address`. They are empty if none has.
  static Interval addresses_around(uintptr_t address) noexcept;

  /// Makes the library's own calls of the function `name` go to `target`. It must have some.
  void redirect_import(const char* name, void* target) const;

  /// Makes later look-ups of `name` in this library find `target`.
  void redirect_export(const char* name, void* target) const;

 private:
  /// The value of an entry of the dynamic section, or zero.
  uintptr_t entry(ElfW(Sxword) tag) const noexcept;
  uintptr_t address_in(ElfW(Sxword) tag) const noexcept;
  bool has_name(const ElfW(Sym) & symbol, const char* name) const noexcept;

  const link_map* map_ = nullptr;
};

}  // namespace allocator::core
