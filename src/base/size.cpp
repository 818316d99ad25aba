#include "base/size.hpp"

#include <cinttypes>
#include <cstdio>

namespace allocator::core {

std::string format_size(size_t bytes) {
  static constexpr const char* kUnits[] = {" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  const unsigned unit = floor_log2(bytes | 1) / 10;
  // Integer arithmetic, because printf's decimal point follows the locale.
  const size_t step = size_t{1} << (10 * unit);
  const size_t tenths = bytes / step * 10 + (bytes % step * 10 + step / 2) / step;
  std::string text = std::to_string(tenths / 10);
  if (tenths % 10 != 0) text += "." + std::to_string(tenths % 10);
  return text + kUnits[unit];
}

std::string format_address(uintptr_t address) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%" PRIxPTR, address);
  return text;
}

}  // namespace allocator::core
