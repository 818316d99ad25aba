#pragma once

#include "device/backend.hpp"

namespace allocator::core {

struct Place {
  Device device;
  uintptr_t address;
};

/// As allocator_copy().
void copy_between(Place to, Place from, size_t size, Stream stream);

}  // namespace allocator::core
