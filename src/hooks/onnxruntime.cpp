// The allocator that ONNX Runtime's environment shares among sessions.
//
// The Python wheel has a private copy of the runtime. The one way to its C API is to be loaded as
// a library of custom operators, which is why this file exports RegisterCustomOps.
#include <cstdlib>
#include <new>

#include "hooks/route.hpp"

namespace allocator::core {
namespace {

constexpr uint32_t kApiVersion = 16;

struct ApiBase {
  void* const* (*get_api)(uint32_t version);
};

/// OrtApi is a table of functions that only ever grows. These are the places of those that we call.
/// Each returns a status, which is null for success.
class Api {
 public:
  explicit Api(void* const* table) : table_(table) {}

  void* create_env(void** env) const {
    constexpr int kLogWarnings = 2;
    return call<3>(kLogWarnings, "allocator", env);
  }
  void* create_cpu_memory_info(void** info) const {
    constexpr int kDeviceAllocator = 0;
    return call<69>(kDeviceAllocator, int{ALLOCATOR_MEMORY_DEFAULT}, info);
  }
  void* register_allocator(void* env, void* allocator) const { return call<176>(env, allocator); }

 private:
  template <size_t place, typename... Arguments>
  void* call(Arguments... arguments) const {
    return reinterpret_cast<void* (*)(Arguments...)>(table_[place])(arguments...);
  }

  void* const* table_;
};

const Client kOnnxRuntime = client_named("onnxruntime");

void* memory_info;

void* allocate(void*, size_t size) {
  if (size == 0) return nullptr;
  if (Arena* arena = arena_for(kOnnxRuntime)) {
    return allocate_or_throw(*arena, size, kOnnxRuntime, "");
  }
  void* block;
  if (posix_memalign(&block, ALLOCATOR_MIN_ALIGNMENT, size) != 0) throw std::bad_alloc();
  return block;
}

void free_block(void*, void* block) {
  if (!free_if_ours(block, kOnnxRuntime)) std::free(block);
}

/// The layout of OrtAllocator. Later versions append functions, which we leave null.
struct {
  uint32_t version = kApiVersion;
  void* (*alloc)(void* self, size_t size) = allocate;
  void (*free)(void* self, void* block) = free_block;
  const void* (*info)(const void* self) = [](const void*) -> const void* { return memory_info; };
  void* appended[16] = {};
} shared_allocator;

}  // namespace
}  // namespace allocator::core

extern "C" ALLOCATOR_API void* RegisterCustomOps(void* /*session_options*/, const void* api_base) {
  using namespace allocator::core;
  const Api api(static_cast<const ApiBase*>(api_base)->get_api(kApiVersion));
  // The environment is counted, and this reference keeps it for as long as our blocks may live.
  void* env;
  if (void* failure = api.create_env(&env)) return failure;
  if (memory_info == nullptr) {
    if (void* failure = api.create_cpu_memory_info(&memory_info)) return failure;
  }
  return api.register_allocator(env, &shared_allocator);
}
