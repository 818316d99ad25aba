// Calls PyTorch's real interface through our declaration of it. Fails if any slot or field differs.
#include <c10/core/Allocator.h>

#include <cstring>

#include "../native/harness.hpp"
#include "hooks/c10.hpp"

namespace ours = allocator::c10_abi;

namespace {

char data, context;
void deleter(void*) {}

struct Real final : c10::Allocator {
  c10::DataPtr allocate(size_t) override {
    return {&data, &context, deleter, c10::Device(c10::DeviceType::CUDA, 7)};
  }
  bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return pointer.get_context() == &context;
  }
  c10::DeleterFnPtr raw_deleter() const override { return deleter; }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

}  // namespace

int main() {
  static_assert(sizeof(ours::DataPtr) == sizeof(c10::DataPtr));
  const c10::Device cpu(c10::DeviceType::CPU);
  CHECK(static_cast<int8_t>(cpu.type()) == ours::kCpuType && cpu.index() == ours::kCpuIndex);

  Real real;
  ours::Allocator* volatile declared = reinterpret_cast<ours::Allocator*>(&real);
  const ours::ReturnedDataPtr pointer = declared->allocate(1);
  CHECK(pointer.data == &data && pointer.context == &context && pointer.deleter == deleter);
  CHECK(pointer.device_type == static_cast<int8_t>(c10::DeviceType::CUDA));
  CHECK(pointer.device_index == 7);
  CHECK(declared->is_simple_data_ptr(pointer) && declared->raw_deleter() == deleter);
  declared->copy_data(&data, "x", 1);
  CHECK(data == 'x');
}
