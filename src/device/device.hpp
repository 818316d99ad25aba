// Device names, and the one table from providers and memory types to devices.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "allocator/allocator.h"

namespace allocator::core {

using Device = allocator_device;

/// Each function throws an Error that names what it did not recognise.
Device parse_device(std::string_view name);
std::string device_name(Device device);
Device device_for(std::string_view provider, int memory_type, int index);

enum class Vendor { cuda, rocm };

/// Gives nothing unless `device` is the device or pinned memory of a GPU.
std::optional<Vendor> vendor_of(Device device) noexcept;
bool is_pinned(Device device) noexcept;
/// The pinned memory of the same GPU.
Device pinned_beside(Device device);

allocator_device_kind register_backend(std::string_view name, const allocator_backend& table);
const allocator_backend& registered_backend(Device device);

int32_t dlpack_type(Device device);
Device device_from_dlpack(int32_t type, int32_t id);

}  // namespace allocator::core
