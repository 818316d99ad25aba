#include "device/device.hpp"

#include <cstdio>

#include "abi/barrier.hpp"
#include "device/backend.hpp"

using namespace allocator::core;

allocator_status allocator_device_parse(const char* name, allocator_device* device) {
  return guarded([&] { *required(device, "device") = parse_device(required(name, "name")); });
}

allocator_status allocator_device_name(allocator_device device,
                                       char name[ALLOCATOR_DEVICE_NAME_SIZE]) {
  return guarded([&] {
    const std::string text = device_name(device);
    std::snprintf(required(name, "name"), ALLOCATOR_DEVICE_NAME_SIZE, "%s", text.c_str());
  });
}

allocator_status allocator_device_for(const char* provider, int memory_type, int index,
                                      allocator_device* device) {
  return guarded([&] {
    *required(device, "device") = device_for(required(provider, "provider"), memory_type, index);
  });
}

allocator_status allocator_device_to_dlpack(allocator_device device, int32_t* type, int32_t* id) {
  return guarded([&] {
    required(id, "id");
    *required(type, "type") = dlpack_type(device);
    *id = ALLOCATOR_DEVICE_INDEX(device);
  });
}

allocator_status allocator_device_from_dlpack(int32_t type, int32_t id, allocator_device* device) {
  return guarded([&] { *required(device, "device") = device_from_dlpack(type, id); });
}

allocator_status allocator_device_describe(allocator_device device, allocator_device_info* info) {
  return guarded([&] {
    const auto backend = open_backend(device);
    const Capabilities capabilities = backend->capabilities();
    allocator_device_info facts{};
    facts.memory_bytes = backend->memory_bytes();
    facts.huge_pages = capabilities.huge_pages;
    facts.page_moves = capabilities.max_remapped_pages != 0;
    write_struct(info, facts, "info");
  });
}

allocator_status allocator_register_backend(const char* name, const allocator_backend* backend,
                                            allocator_device_kind* kind) {
  return guarded([&] {
    allocator_backend table{};
    std::memcpy(&table, backend, common_size(backend, "backend"));
    required(kind, "kind");
    *kind = register_backend(required(name, "name"), table);
  });
}
