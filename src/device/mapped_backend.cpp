#include "device/mapped_backend.hpp"

namespace allocator::core {

bool MappedBackend::prepare() {
  int supported = 1;
  if (!driver_.is_hip())
    driver_.call(driver_.get_attribute, &supported, driver_api::kCudaHasVirtualMemory, index_);
  if (supported == 0) return false;
  const DeviceGuard guard(*this);
  size_t granularity;
  driver_.call(driver_.granularity, &granularity, &properties_, 0);
  for (int other = 0; other < driver_.device_count(); ++other) {
    int reaches = other == index_;
    if (other != index_) driver_.call(driver_.can_access_peer, &reaches, other, index_);
    if (reaches != 0) access_.emplace_back().location.id = other;
  }
  return granularity != 0 && kHugePage % granularity == 0;
}

Capabilities MappedBackend::capabilities() const noexcept {
  Capabilities found = GpuBackend::capabilities();
  found.placement = Placement::device_pages;
  found.huge_pages = true;
  // A move maps one page twice for a moment, which HIP has not been seen to get right.
  found.max_remapped_pages = driver_.is_hip() ? 0 : SIZE_MAX / 2;
  return found;
}

uintptr_t MappedBackend::reserve(size_t size) noexcept {
  uintptr_t address = 0;
  return succeeds([&] { driver_.call(driver_.reserve, &address, size, kHugePage, 0, 0); }) ? address
                                                                                           : 0;
}

void MappedBackend::unreserve(Interval addresses) noexcept {
  clean_up([&] {
    drop(addresses);
    driver_.call_with_retry(driver_.unreserve, addresses.begin, addresses.size());
  });
}

bool MappedBackend::map(Interval addresses) noexcept {
  const bool mapped = succeeds([&] {
    for (uintptr_t page = addresses.begin; page < addresses.end; page += kHugePage) {
      driver_api::Handle handle;
      driver_.call(driver_.create, &handle, kHugePage, &properties_, 0);
      const int result = driver_.attempt(driver_.map, page, kHugePage, 0, handle, 0);
      if (result != driver_api::kSuccess) driver_.call_with_retry(driver_.release, handle);
      driver_.check(driver_.map, result);
      pages_[page] = handle;
    }
    driver_.call(driver_.set_access, addresses.begin, addresses.size(), access_.data(),
                 access_.size());
  });
  if (!mapped) unmap(addresses);
  return mapped;
}

/// Never refuses: after a part has gone, the pages could not be called whole.
bool MappedBackend::unmap(Interval addresses) noexcept {
  clean_up([&] { drop(addresses); });
  return true;
}

Remap MappedBackend::move(uintptr_t from, uintptr_t to) noexcept {
  const bool moved = succeeds([&] {
    driver_.call(driver_.map, to, kHugePage, 0, pages_.at(from), 0);
    const int result =
        driver_.attempt(driver_.set_access, to, kHugePage, access_.data(), access_.size());
    driver_.call_with_retry(driver_.unmap, result == driver_api::kSuccess ? from : to, kHugePage);
    driver_.check(driver_.set_access, result);
    auto page = pages_.extract(from);
    page.key() = to;
    pages_.insert(std::move(page));
  });
  return moved ? Remap::done : Remap::refused;
}

void MappedBackend::drop(Interval addresses) noexcept {
  auto page = pages_.lower_bound(addresses.begin);
  for (; page != pages_.end() && page->first < addresses.end; page = pages_.erase(page)) {
    driver_.call_with_retry(driver_.unmap, page->first, kHugePage);
    driver_.call_with_retry(driver_.release, page->second);
  }
}

}  // namespace allocator::core
