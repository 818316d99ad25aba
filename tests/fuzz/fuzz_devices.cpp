// Names of devices and providers, against the tables of docs/devices.md.
#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <string>

#include "input.hpp"

namespace {

std::string folded(std::string text) {
  const auto is_ignored = [](char letter) { return letter == '_' || letter == ' '; };
  text.erase(std::remove_if(text.begin(), text.end(), is_ignored), text.end());
  for (char& letter : text) letter = std::tolower(static_cast<unsigned char>(letter));
  return text;
}

/// Returns the canonical name of the device that `text` names, or nothing if it names none.
std::optional<std::string> expected_name(const std::string& text) {
  static const std::map<std::string, std::string> kinds = {
      {"cpu", "cpu"},
      {"cuda", "cuda"},
      {"cudapinned", "cuda_pinned"},
      {"rocm", "rocm"},
      {"hip", "rocm"},
      {"migraphx", "rocm"},
      {"rocmpinned", "rocm_pinned"},
      {"hippinned", "rocm_pinned"},
      {"migraphxpinned", "rocm_pinned"},
  };
  const size_t colon = text.find(':');
  const auto kind = kinds.find(folded(text.substr(0, colon)));
  const std::string digits = colon == text.npos ? "0" : text.substr(colon + 1);
  if (kind == kinds.end() || digits.empty()) return std::nullopt;
  int index = 0;
  for (const char digit : digits) {
    if (digit < '0' || digit > '9' || (index = 10 * index + digit - '0') > 65535) return {};
  }
  if (kind->second != "cpu") return kind->second + ":" + std::to_string(index);
  return index == 0 ? std::optional<std::string>("cpu") : std::nullopt;
}

std::string name_of(allocator_device device) {
  char name[ALLOCATOR_DEVICE_NAME_SIZE];
  CHECK(allocator_device_name(device, name) == ALLOCATOR_OK);
  return name;
}

void try_as_device(const std::string& text) {
  allocator_device device = UINT32_MAX;
  const allocator_status status = allocator_device_parse(text.c_str(), &device);
  if (const auto expected = expected_name(text)) {
    CHECK(status == ALLOCATOR_OK && name_of(device) == *expected);
  } else {
    CHECK(is_refused(status, "device '") && device == UINT32_MAX);
    CHECK(std::strlen(allocator_last_error()) < 200);
  }
}

void try_as_provider(const std::string& text) {
  static const std::map<std::string, std::string> homes = {
      {"cpu", ""},          {"dnnl", ""},     {"onednn", ""},       {"cuda", "cuda"},
      {"tensorrt", "cuda"}, {"rocm", "rocm"}, {"migraphx", "rocm"},
  };
  const std::string name = folded(text);
  const auto home = std::find_if(homes.begin(), homes.end(), [&](const auto& entry) {
    return name == entry.first || name == entry.first + "executionprovider";
  });
  for (int type = -3; type <= 1; ++type) {
    allocator_device device;
    const allocator_status status = allocator_device_for(text.c_str(), type, 7, &device);
    if (home == homes.end()) {
      CHECK(is_refused(status, "unknown provider"));
      return;
    }
    if (type == -3 || type == 1) {
      CHECK(is_refused(status, "unknown memory type"));
      continue;
    }
    const bool pageable = home->second.empty() || type == ALLOCATOR_MEMORY_CPU_INPUT;
    const char* suffix = type == ALLOCATOR_MEMORY_DEFAULT ? ":7" : "_pinned:7";
    CHECK(status == ALLOCATOR_OK && name_of(device) == (pageable ? "cpu" : home->second + suffix));
  }
}

/// Checks that a number either survives every round trip as a device, or is refused by every call.
void try_as_number(allocator_device device) {
  int32_t type, id;
  allocator_device back;
  if (device != ALLOCATOR_CPU && (device >> 16) - 1 >= 4) {
    char name[ALLOCATOR_DEVICE_NAME_SIZE];
    allocator_arena* arena;
    allocator_device_info info{sizeof info, 0, 0, 0};
    CHECK(is_refused(allocator_device_name(device, name), "is not a device"));
    CHECK(is_refused(allocator_device_to_dlpack(device, &type, &id), "is not a device"));
    CHECK(is_refused(allocator_device_describe(device, &info), "is not a device"));
    CHECK(is_refused(allocator_arena_create(device, nullptr, &arena), "is not a device"));
    CHECK(is_refused(allocator_arena_default(device, &arena), "is not a device"));
    CHECK(is_refused(allocator_arena_staging(device, &arena), "is not a device"));
    CHECK(is_refused(allocator_synchronize(device, nullptr), "is not a device"));
    CHECK(is_refused(allocator_copy(device, &type, ALLOCATOR_CPU, &id, 1, nullptr), "not a dev"));
    return;
  }
  CHECK(allocator_device_parse(name_of(device).c_str(), &back) == ALLOCATOR_OK && back == device);
  CHECK(allocator_device_to_dlpack(device, &type, &id) == ALLOCATOR_OK);
  CHECK(allocator_device_from_dlpack(type, id, &back) == ALLOCATOR_OK && back == device);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string text(data, std::find(data, data + size, 0));
  try_as_device(text);
  try_as_provider(text);
  if (allocator_device device; size == sizeof device) {
    std::memcpy(&device, data, sizeof device);
    try_as_number(device);
  }
  return 0;
}
