// Device names, and the one table from providers and memory types to devices.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "allocator/allocator.h"

namespace allocator::core {

using Device = allocator_device;

/// Each function throws an Error that names what it did not recognise.
Device parse_device(std::string_view name);
std::string device_name(Device device);
Device device_for(std::string_view provider, int memory_type, int index);

int32_t dlpack_type(Device device);
Device device_from_dlpack(int32_t type, int32_t id);

}  // namespace allocator::core
