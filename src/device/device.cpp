#include "device/device.hpp"

#include <charconv>
#include <iterator>

#include "base/error.hpp"

namespace allocator::core {
namespace {

using Kind = allocator_device_kind;

constexpr int kMaxIndex = 0xffff;

struct KindFacts {
  std::string_view name;
  int32_t dlpack_type;
};

// Indexed by Kind.
constexpr KindFacts kKinds[] = {
    {"cpu", 1}, {"cuda", 2}, {"cuda_pinned", 3}, {"rocm", 10}, {"rocm_pinned", 11},
};

struct Spelling {
  std::string_view folded;
  Kind kind;
};

constexpr Spelling kSpellings[] = {
    {"cpu", ALLOCATOR_KIND_CPU},
    {"cuda", ALLOCATOR_KIND_CUDA},
    {"cudapinned", ALLOCATOR_KIND_CUDA_PINNED},
    {"rocm", ALLOCATOR_KIND_ROCM},
    {"hip", ALLOCATOR_KIND_ROCM},
    {"migraphx", ALLOCATOR_KIND_ROCM},
    {"rocmpinned", ALLOCATOR_KIND_ROCM_PINNED},
    {"hippinned", ALLOCATOR_KIND_ROCM_PINNED},
    {"migraphxpinned", ALLOCATOR_KIND_ROCM_PINNED},
};

// There is no column for CPU_INPUT: the host reads it at once, so it is always pageable. A copy to
// or from pinned memory is asynchronous, and the host would see bytes that have not arrived.
struct Provider {
  std::string_view folded;
  Kind default_kind;
  Kind cpu_output_kind;
};

constexpr Provider kProviders[] = {
    {"cpu", ALLOCATOR_KIND_CPU, ALLOCATOR_KIND_CPU},
    {"dnnl", ALLOCATOR_KIND_CPU, ALLOCATOR_KIND_CPU},
    {"onednn", ALLOCATOR_KIND_CPU, ALLOCATOR_KIND_CPU},
    {"cuda", ALLOCATOR_KIND_CUDA, ALLOCATOR_KIND_CUDA_PINNED},
    {"tensorrt", ALLOCATOR_KIND_CUDA, ALLOCATOR_KIND_CUDA_PINNED},
    {"rocm", ALLOCATOR_KIND_ROCM, ALLOCATOR_KIND_ROCM_PINNED},
    {"migraphx", ALLOCATOR_KIND_ROCM, ALLOCATOR_KIND_ROCM_PINNED},
};

/// Drops case, underscores and spaces, so that "CudaPinned" is "cuda_pinned".
std::string fold(std::string_view text) {
  std::string folded;
  for (const char c : text) {
    if (c == '_' || c == ' ') continue;
    folded += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return folded;
}

std::string quote(std::string_view text) {
  constexpr size_t kShown = 60;
  return "'" + std::string(text.substr(0, kShown)) + (text.size() > kShown ? "...'" : "'");
}

Device make_device(Kind kind, int index) {
  if (index < 0 || index > kMaxIndex) {
    reject("device index " + std::to_string(index) + " is not between 0 and 65535");
  }
  // Pageable memory is one place, whichever GPU asks for it.
  return ALLOCATOR_DEVICE(kind, kind == ALLOCATOR_KIND_CPU ? 0 : index);
}

int parse_index(std::string_view digits, std::string_view name) {
  int index = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, index);
  if (error != std::errc() || stop != end || digits.front() == '-' || index > kMaxIndex) {
    reject("device " + quote(name) + ": the index must be a whole number from 0 to 65535");
  }
  return index;
}

const KindFacts& facts_of(Device device) {
  const size_t kind = device >> 16;
  if (kind >= std::size(kKinds) || (kind == ALLOCATOR_KIND_CPU && device != ALLOCATOR_CPU)) {
    reject(std::to_string(device) + " is not a device; make one with allocator_device_parse()");
  }
  return kKinds[kind];
}

const Provider& find_provider(std::string_view name) {
  const std::string folded = fold(name);
  for (const Provider& provider : kProviders) {
    if (folded == provider.folded || folded == std::string(provider.folded) + "executionprovider") {
      return provider;
    }
  }
  reject("unknown provider " + quote(name) +
         ": expected cpu, dnnl, cuda, tensorrt, rocm or migraphx");
}

}  // namespace

Device parse_device(std::string_view name) {
  const size_t colon = name.find(':');
  const std::string folded = fold(name.substr(0, colon));
  for (const auto& [spelling, kind] : kSpellings) {
    if (folded != spelling) continue;
    const int index = colon == name.npos ? 0 : parse_index(name.substr(colon + 1), name);
    if (kind == ALLOCATOR_KIND_CPU && index != 0) {
      reject("device " + quote(name) + ": there is only one cpu device");
    }
    return make_device(kind, index);
  }
  reject("unknown device " + quote(name) +
         ": expected cpu, cuda:N, cuda_pinned:N, rocm:N or rocm_pinned:N");
}

std::string device_name(Device device) {
  const std::string kind(facts_of(device).name);
  if (device == ALLOCATOR_CPU) return kind;
  return kind + ":" + std::to_string(ALLOCATOR_DEVICE_INDEX(device));
}

Device device_for(std::string_view provider_name, int memory_type, int index) {
  const Provider& provider = find_provider(provider_name);
  switch (memory_type) {
    case ALLOCATOR_MEMORY_DEFAULT:
      return make_device(provider.default_kind, index);
    case ALLOCATOR_MEMORY_CPU_INPUT:
      return make_device(ALLOCATOR_KIND_CPU, index);
    case ALLOCATOR_MEMORY_CPU_OUTPUT:
      return make_device(provider.cpu_output_kind, index);
  }
  reject("unknown memory type " + std::to_string(memory_type) +
         ": expected DEFAULT (0), CPU_OUTPUT (-1) or CPU_INPUT (-2)");
}

int32_t dlpack_type(Device device) { return facts_of(device).dlpack_type; }

Device device_from_dlpack(int32_t type, int32_t id) {
  for (size_t kind = 0; kind < std::size(kKinds); ++kind) {
    if (kKinds[kind].dlpack_type != type) continue;
    // Some producers give the CPU an id of -1.
    return make_device(static_cast<Kind>(kind), kind == ALLOCATOR_KIND_CPU ? 0 : id);
  }
  reject("DLPack device type " + std::to_string(type) + " is none of CPU, CUDA, ROCm or pinned");
}

}  // namespace allocator::core
