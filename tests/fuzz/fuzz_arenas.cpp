// Sequences of calls on arenas and their blocks, against a model of what the header promises.
#include <array>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "input.hpp"
#include "patterns.hpp"

namespace {

using allocator::core::as_address;
using allocator::core::as_pointer;
using allocator::core::MiB;

/// Every request is either below kModest, or at least kImpossible, which no machine can meet.
constexpr size_t kModest = 16 * MiB, kImpossible = size_t{1} << 47;

/// A registered kind of device. Its memory is the host's, so that patterns can be checked.
struct Vendor {
  static Vendor& instance() {
    static Vendor vendor;
    return vendor;
  }

  Vendor() {
    allocator_backend table{};
    table.struct_size = sizeof table;
    table.device_count = 1;
    table.allocate = [](void*, int, size_t size, void** memory) {
      if (instance().is_full || size >= kImpossible) return 1;
      ++instance().regions;
      return posix_memalign(memory, ALLOCATOR_MIN_ALIGNMENT, size);
    };
    table.free = [](void*, int, void* memory, size_t) {
      --instance().regions;
      std::free(memory);
    };
    table.copy = [](void*, int, void* to, const void* from, size_t size, allocator_direction,
                    allocator_stream) { return std::memcpy(to, from, size) == nullptr ? 1 : 0; };
    table.zero = [](void*, int, void* memory, size_t size, allocator_stream) {
      return std::memset(memory, 0, size) == nullptr ? 1 : 0;
    };
    table.synchronize = [](void*, int) { return 0; };
    allocator_device_kind kind;
    CHECK(allocator_register_backend("vendor", &table, &kind) == ALLOCATOR_OK);
    device = ALLOCATOR_DEVICE(kind, 0);
  }

  allocator_device device;
  int regions = 0;
  bool is_full = false;
};

enum class Kind { host, debug, over_region, vendor };

struct Model {
  allocator_arena* arena = nullptr;
  Kind kind = Kind::host;
  int references = 0;
  uint64_t limit = ALLOCATOR_NO_LIMIT;
  std::vector<Patterned> blocks;
  uint64_t failures = 0, faults = 0, faults_checked = 0, least_peak = 0;
  uintptr_t last_freed = 0;
  /// An arena over a region has these set until it calls back to release the region.
  void* allocation = nullptr;
  allocator::core::Interval region;

  bool exists() const { return references != 0 || !blocks.empty(); }
  bool is_pageable() const { return kind == Kind::host || kind == Kind::debug; }
  uint64_t live_bytes() const {
    uint64_t sum = 0;
    for (const Patterned& block : blocks) sum += block.size;
    return sum;
  }
  bool has_block_at(uintptr_t address) const {
    return std::any_of(blocks.begin(), blocks.end(),
                       [&](const Patterned& block) { return block.address == address; });
  }
};

class Session {
 public:
  explicit Session(Input input) : input_(input) { Vendor::instance().is_full = false; }

  void run() {
    constexpr void (Session::* kSteps[])(Model&) = {
        &Session::allocate,  &Session::allocate, &Session::allocate_many, &Session::reallocate,
        &Session::free_one,  &Session::free_one, &Session::free_some,     &Session::free_wrongly,
        &Session::set_limit, &Session::trim,     &Session::check,         &Session::reconfigure,
        &Session::release,   &Session::copy,     &Session::call_wrongly};
    while (input_.has_more()) {
      const uint8_t choice = input_.byte();
      Model& model = models_[choice >> 6];
      if (!model.exists()) {
        create(model);
      } else if (model.references == 0) {  // The arena is released, but its blocks live on.
        choice % 2 ? reallocate(model) : free_one(model);
      } else {
        (this->*kSteps[(choice & 63) % std::size(kSteps)])(model);
      }
      audit(model);
    }
    for (Model& model : models_) {
      for (; model.references != 0; --model.references) allocator_arena_release(model.arena);
      while (!model.blocks.empty()) free_at(model, 0);
      audit(model);
    }
    CHECK(Vendor::instance().regions == 0);
  }

 private:
  /// Returns a size near a power of two or an eighth between two, where size classes change.
  size_t read_size() {
    const uint8_t scale = input_.byte(), detail = input_.byte();
    if (scale == 255) return (kImpossible << detail % 16) + detail;
    const size_t size = (size_t{8} + detail % 8) << scale % 23 >> 3;
    return std::max<size_t>(size + detail / 8 % 4, 2) - 2;
  }
  size_t read_alignment() {
    const uint8_t choice = input_.byte();
    return choice < 192 ? 0 : size_t{1} << choice % 22;
  }
  allocator_stream read_stream() {
    return input_.one_of({ALLOCATOR_STREAM_DEFAULT, as_pointer(1), ALLOCATOR_STREAM_UNKNOWN});
  }

  void create(Model& model) {
    model = {};
    model.kind = static_cast<Kind>(input_.below(4));
    if (model.kind == Kind::over_region) return create_over(model);
    allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
    options.debug = model.kind == Kind::debug;
    options.huge_pages = input_.below(2);
    if (input_.below(2)) options.limit = model.limit = read_size();
    const auto device = model.is_pageable() ? ALLOCATOR_CPU : Vendor::instance().device;
    CHECK(allocator_arena_create(device, &options, &model.arena) == ALLOCATOR_OK);
    CHECK(allocator_arena_device(model.arena) == device);
    model.references = 1;
  }

  void create_over(Model& model) {
    const size_t skew = input_.byte(), size = read_size() % kModest;
    CHECK(posix_memalign(&model.allocation, 4096, skew + size + 1) == 0);
    const uintptr_t begin = as_address(model.allocation) + skew;
    model.region = {(begin + 63) / 64 * 64, (begin + size) / 64 * 64};
    const auto release = [](void* context) {
      std::free(std::exchange(static_cast<Model*>(context)->allocation, nullptr));
    };
    const allocator_status status = allocator_arena_create_over(
        ALLOCATOR_CPU, as_pointer(begin), size, release, &model, &model.arena);
    if (model.region.empty()) {
      CHECK(is_refused(status, "no room") && model.allocation != nullptr);
      return release(&model);
    }
    CHECK(status == ALLOCATOR_OK);
    model.references = 1;
  }

  /// Returns whether the request was met. If it was not, checks that the refusal had a cause.
  bool was_served(Model& model, allocator_status status, size_t size, size_t alignment) {
    if (status == ALLOCATOR_OK) return true;
    CHECK(status == ALLOCATOR_OUT_OF_MEMORY && error_says("cannot allocate"));
    ++model.failures;
    const bool is_bounded = model.limit != ALLOCATOR_NO_LIMIT || model.kind == Kind::over_region;
    const bool has_room =
        size + alignment + 4 * MiB <= model.limit &&
        (model.kind != Kind::over_region || size + 2 * alignment + 64 <= model.region.size());
    CHECK(size >= kImpossible || (model.kind == Kind::vendor && Vendor::instance().is_full) ||
          (is_bounded && !(model.blocks.empty() && has_room)));
    return false;
  }

  void adopt(Model& model, void* pointer, size_t size, size_t alignment) {
    const Patterned block{as_address(pointer), size, ++seeds_};
    CHECK(pointer != nullptr && block.address % std::max<size_t>(alignment, 64) == 0);
    if (size == 0) return allocator_free(model.arena, pointer, nullptr);
    if (model.kind == Kind::over_region)
      CHECK(model.region.begin <= block.address && block.address + size <= model.region.end);
    for (const Model& any : models_) {
      for (const Patterned& other : any.blocks)
        CHECK(other.address + other.size <= block.address || block.address + size <= other.address);
    }
    block.write();
    model.blocks.push_back(block);
  }

  void request(Model& model, size_t size, size_t alignment, bool zeroed, allocator_stream stream) {
    void* pointer = &model;
    const auto call = zeroed ? allocator_allocate_zeroed : allocator_allocate;
    if (!was_served(model, call(model.arena, size, alignment, stream, &pointer), size, alignment)) {
      CHECK(pointer == &model);
      return;
    }
    CHECK(!zeroed || Patterned{as_address(pointer), size}.is_zero());
    adopt(model, pointer, size, alignment);
  }

  void allocate(Model& model) {
    const size_t size = read_size(), alignment = read_alignment();
    const bool zeroed = input_.below(2);
    request(model, size, alignment, zeroed, read_stream());
  }

  /// Allocates enough blocks to fill slabs and overflow a thread's cache.
  void allocate_many(Model& model) {
    const size_t size = read_size() % 70'000;
    for (size_t count = input_.byte(); count != 0 && model.blocks.size() < 300; --count) {
      const uint64_t failures = model.failures;
      request(model, size, 0, false, nullptr);
      if (model.failures != failures) return;
    }
  }

  void reallocate(Model& model) {
    if (model.blocks.empty()) return;
    const size_t index = input_.below(model.blocks.size());
    const Patterned old = model.blocks[index];
    const size_t size = read_size(), alignment = read_alignment();
    void* pointer = as_pointer(old.address);
    const auto status = allocator_reallocate(model.arena, size, alignment, read_stream(), &pointer);
    if (!was_served(model, status, size, alignment)) {
      CHECK(pointer == as_pointer(old.address) && old.is_intact());
      return;
    }
    CHECK(Patterned{as_address(pointer), old.size, old.seed}.is_intact(size));
    model.blocks.erase(model.blocks.begin() + index);
    if (size != 0 || model.exists()) adopt(model, pointer, size, alignment);
  }

  void free_at(Model& model, size_t index, allocator_stream stream = ALLOCATOR_STREAM_OWN) {
    const Patterned block = model.blocks[index];
    CHECK(block.is_intact());
    model.blocks.erase(model.blocks.begin() + index);
    allocator_free(model.arena, as_pointer(model.last_freed = block.address), stream);
  }

  void free_one(Model& model) {
    if (model.blocks.empty()) return;
    const size_t index = input_.below(model.blocks.size());
    free_at(model, index, read_stream());
  }

  /// Frees blocks at a fixed stride, which leaves holes, sometimes on a thread that then ends.
  void free_some(Model& model) {
    const auto work = [&, stride = input_.below(4)] {
      for (size_t i = 0; i < model.blocks.size(); i += stride) free_at(model, i);
    };
    input_.below(4) == 3 ? std::thread(work).join() : work();
  }

  void free_wrongly(Model& model) {
    const Model& owner = models_[input_.below(models_.size())];
    uintptr_t address = owner.last_freed;
    if (!owner.blocks.empty() && input_.below(2)) {
      const Patterned& block = owner.blocks[input_.below(owner.blocks.size())];
      address = block.address + read_size() % block.size;
    }
    if (address == 0 || model.has_block_at(address)) return;
    if (void* pointer = as_pointer(address); input_.below(2)) {
      CHECK(is_refused(allocator_reallocate(model.arena, 8, 0, nullptr, &pointer), "not a live"));
    } else {
      allocator_free(model.arena, pointer, nullptr);
      ++model.faults;
    }
  }

  void set_limit(Model& model) {
    const uint64_t limit = input_.below(4) == 0 ? ALLOCATOR_NO_LIMIT : read_size();
    const allocator_status status = allocator_arena_set_limit(model.arena, limit);
    if (status == ALLOCATOR_OK) {
      model.limit = limit;
    } else {
      CHECK(status == ALLOCATOR_OUT_OF_MEMORY && stats_of(model).reserved_bytes > limit);
      CHECK(!model.blocks.empty() || model.kind == Kind::over_region);
    }
  }

  void trim(Model& model) {
    const uint64_t before = stats_of(model).reserved_bytes;
    const uint64_t given_back = allocator_arena_trim(model.arena);
    const uint64_t after = stats_of(model).reserved_bytes;
    CHECK(after + given_back <= before);  // The purge thread may have given back more.
    CHECK(after == 0 || !model.blocks.empty() || model.kind == Kind::over_region);
    for (const Patterned& block : model.blocks) CHECK(block.is_intact());
  }

  void check(Model& model) {
    const bool leaks = input_.below(2);
    const bool has_faults = std::exchange(model.faults_checked, model.faults) != model.faults;
    const bool is_misused = has_faults || (leaks && !model.blocks.empty());
    CHECK(allocator_arena_check(model.arena, leaks) ==
          (is_misused ? ALLOCATOR_MISUSE : ALLOCATOR_OK));
  }

  void reconfigure(Model& model) {
    switch (input_.below(5)) {
      case 0:
        CHECK(allocator_arena_set_huge_pages(model.arena, input_.below(2)) == ALLOCATOR_OK);
        break;
      case 1:
        if (const double delay = input_.one_of<double>({0, 1e-3, 1e300, INFINITY});
            model.is_pageable())
          CHECK(allocator_arena_set_idle_delay(model.arena, delay) == ALLOCATOR_OK);
        break;
      case 2:
        allocator_arena_reset_peaks(model.arena);
        model.least_peak = 0;
        CHECK(stats_of(model).peak_live_bytes == model.live_bytes());
        break;
      case 3:
        allocator_arena_retain(model.arena);
        ++model.references;
        break;
      default:
        Vendor::instance().is_full = input_.below(2);
    }
  }

  void release(Model& model) {
    --model.references;
    allocator_arena_release(model.arena);
  }

  /// Copies a block to a block of any arena, which must then hold the same pattern.
  void copy(Model& model) {
    Model& target = models_[input_.below(models_.size())];
    if (model.blocks.empty() || target.references == 0) return;
    const Patterned from = model.blocks[input_.below(model.blocks.size())];
    const size_t count = target.blocks.size();
    request(target, from.size, 0, false, nullptr);
    if (target.blocks.size() == count) return;
    Patterned& to = target.blocks.back();
    CHECK(allocator_copy(allocator_arena_device(target.arena), as_pointer(to.address),
                         allocator_arena_device(model.arena), as_pointer(from.address), from.size,
                         nullptr) == ALLOCATOR_OK);
    to.seed = from.seed;
    CHECK(to.is_intact());
    const auto record = input_.below(2) ? allocator_record_work : allocator_record_stream;
    CHECK(record(target.arena, as_pointer(to.address), read_stream()) == ALLOCATOR_OK);
  }

  void call_wrongly(Model& model) {
    const auto call =
        input_.one_of({allocator_allocate, allocator_allocate_zeroed, allocator_reallocate});
    void* const before = model.blocks.empty() ? nullptr : as_pointer(model.blocks[0].address);
    void* pointer = before;
    const size_t size = read_size(), bits = input_.byte();
    const size_t alignment = bits % 2 ? size_t{3} << bits / 4 : 4 * MiB << bits % 42;
    const double delay = input_.one_of<double>({-1, -INFINITY, NAN});
    allocator_stats unsized{};
    CHECK(is_refused(call(model.arena, size, alignment, nullptr, &pointer), "alignment"));
    CHECK(is_refused(call(model.arena, ~size, 0, nullptr, &pointer), "negative"));
    CHECK(is_refused(call(nullptr, size, 0, nullptr, &pointer), "must not be null"));
    CHECK(is_refused(call(model.arena, size, 0, nullptr, nullptr), "must not be null"));
    CHECK(allocator_arena_set_idle_delay(model.arena, delay) == ALLOCATOR_INVALID_ARGUMENT);
    CHECK(is_refused(allocator_arena_stats(model.arena, &unsized), "struct_size"));
    CHECK(pointer == before);
  }

  static allocator_stats stats_of(const Model& model) {
    allocator_stats stats{};
    stats.struct_size = sizeof stats;
    CHECK(allocator_arena_stats(model.arena, &stats) == ALLOCATOR_OK);
    return stats;
  }

  void audit(Model& model) {
    if (model.kind == Kind::over_region) CHECK(model.exists() == (model.allocation != nullptr));
    if (model.references == 0) return;
    const allocator_stats stats = stats_of(model);
    model.least_peak = std::max(model.least_peak, model.live_bytes());
    CHECK(stats.live_bytes == model.live_bytes() && stats.peak_live_bytes >= model.least_peak);
    CHECK(stats.allocations - stats.frees == model.blocks.size());
    CHECK(stats.failures == model.failures && stats.faults == model.faults);
    CHECK(stats.live_bytes <= stats.reserved_bytes && stats.reserved_bytes <= model.limit);
    CHECK(stats.reserved_bytes <= stats.peak_reserved_bytes);
  }

  Input input_;
  std::array<Model, 4> models_;
  uint64_t seeds_ = 0;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Session({data, size}).run();
  return 0;
}
