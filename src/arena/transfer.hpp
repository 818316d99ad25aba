#pragma once

#include "device/backend.hpp"

namespace allocator::core {

struct Place {
  Device device;
  uintptr_t address;
};

/// Copies as allocator_copy() does.
void copy_between(Place to, Place from, size_t size, Stream stream);

}  // namespace allocator::core
