// What Linux says about this process's memory.
#pragma once

#include <cstddef>
#include <string>

namespace allocator::core::host {

/// Physical memory, or the tightest cgroup limit if that is lower. `root` is where to find /proc
/// and /sys.
size_t memory_bytes(const std::string& root = "");

/// Whether transparent huge pages of exactly `size` can be had. With 64 KiB base pages they are
/// 512 MiB, far too coarse to ask for.
bool has_huge_pages(size_t size);

bool has_strict_overcommit();
/// Gives SIZE_MAX if there is no limit.
size_t address_space_limit() noexcept;
size_t max_mappings();

}  // namespace allocator::core::host
