// failing_calls SUBJECT CALL (once | onward) [unmapped | taken]: runs a job with the Nth call
// failing, each N in a process of its own, until a run makes fewer calls. Prints how many there
// were.
#include <sys/resource.h>

#include <thread>

#include "../native/vendor.hpp"
#include "allocator/allocator.hpp"
#include "job.hpp"
#include "process.hpp"

using namespace allocator::core;

namespace {

constexpr int kNothingFailed = 77;

/// Returns null if memory is lacking.
allocator_arena* try_to_create(std::string_view subject) {
  allocator_arena* arena = nullptr;
  if (subject == "region") {
    alignas(4096) static char memory[Job::kLimit];
    succeeded(allocator_arena_create_over(ALLOCATOR_CPU, memory, sizeof memory, nullptr, nullptr,
                                          &arena));
    return arena;
  }
  static allocator_device_kind kind = ALLOCATOR_KIND_CPU;
  if (subject == "vendor" && kind == ALLOCATOR_KIND_CPU) {
    const allocator_backend table = Vendor::table();
    if (!succeeded(allocator_register_backend("a_vendor_with_a_long_name", &table, &kind)))
      return nullptr;
  }
  allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
  options.limit = Job::kLimit;
  options.idle_delay = 3600;  // The purge thread starts, but makes no call that would be counted.
  options.debug = subject == "debug";
  // Huge pages are quicker only for a debug arena, which writes all of a block. Pages move anyway.
  options.huge_pages = options.debug;
  succeeded(allocator_arena_create(ALLOCATOR_DEVICE(kind, 0), &options, &arena));
  return arena;
}

/// Returns how many calls failed, as the next function does.
size_t try_an_arena(std::string_view subject) {
  // Any limit on addresses gives the largest blocks mappings of their own.
  const rlimit addresses{size_t{1} << 40, size_t{1} << 40};
  if (subject == "scarce") CHECK(setrlimit(RLIMIT_AS, &addresses) == 0);
  allocator_arena* arena = try_to_create(subject);
  if (arena == nullptr) injection::stop();
  if (arena == nullptr) arena = try_to_create(subject);
  CHECK(arena != nullptr);
  Job job(arena);
  job.run();
  job.free_all();
  allocator_arena_trim(arena);
  const size_t failed = injection::stop();

  // Once the system has recovered, so has the arena: it refuses only what is over the limit.
  const uint64_t refusals = job.refusals();
  job.run();
  CHECK(job.refusals() - refusals <= 2);
  job.free_all();
  allocator_arena_trim(arena);
  const allocator_stats stats = job.audit();
  CHECK(stats.reserved_bytes == 0 || subject == "region");
  allocator_device_info host{sizeof host, 0, 0, 0};
  CHECK(allocator_device_describe(ALLOCATOR_CPU, &host) == ALLOCATOR_OK);
  if (failed == 0 && subject == "host") CHECK((stats.moved_bytes > 0) == (host.page_moves != 0));
  CHECK(allocator_arena_check(arena, 1) == ALLOCATOR_OK);
  allocator_arena_release(arena);
  CHECK(Vendor::regions == 0 && Vendor::events == 0 && injection::taken_targets_are_intact());
  return failed;
}

size_t try_the_planner() {
  const int64_t lower[] = {0, 0, 1, 2, 3, 4, 4, 5}, upper[] = {1, 3, 4, 5, 5, 6, 7, 7};
  const int64_t size[] = {4, 2, 1, 1, 2, 3, 1, 3}, alignment[] = {1, 2, 1, 1, 2, 4, 1, 1};
  const allocator_problem problem{sizeof problem, 8,       lower,   upper, size,   alignment,
                                  nullptr,        nullptr, nullptr, 0,     nullptr};
  int64_t offsets[8];
  allocator_plan plan{sizeof plan, 0, 0, 0, 0};
  const bool solved = succeeded(allocator_plan_solve(&problem, nullptr, offsets, &plan));
  if (solved) succeeded(allocator_plan_check(&problem, offsets, plan.size));
  const size_t failed = injection::stop();
  if (!solved) CHECK(allocator_plan_solve(&problem, nullptr, offsets, &plan) == ALLOCATOR_OK);
  CHECK(allocator_plan_check(&problem, offsets, plan.size) == ALLOCATOR_OK);
  return failed;
}

/// Describing the host tries a move, which some kernels refuse every time.
size_t try_the_probe() {
  const size_t addresses = proc_bytes("/proc/self/status", "VmSize:");
  allocator_device_info host{sizeof host, 0, 0, 0};
  succeeded(allocator_device_describe(ALLOCATOR_CPU, &host));
  CHECK(proc_bytes("/proc/self/status", "VmSize:") == addresses);
  return injection::stop();
}

/// Idle memory must go back after all, if the thread for that could not be started at first.
size_t try_idling() {
  allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
  options.idle_delay = 0.01;
  const allocator::Arena arena(ALLOCATOR_CPU, options);
  arena.allocate(64 * MiB);
  const size_t failed = injection::stop();
  for (int tries = 0; arena.stats().reserved_bytes > 8 * MiB; ++tries) {
    CHECK(tries < 3000);
    arena.allocate(1 * MiB);
    usleep(10'000);
  }
  return failed;
}

/// Blocks must outlive the last reference, even if their thread's cache cannot be reached then.
size_t try_outliving() {
  allocator_arena* arena;
  allocator::check(allocator_arena_create(ALLOCATOR_CPU, nullptr, &arena));
  std::array<Patterned, 20> blocks;
  for (Patterned& block : blocks) {
    void* address;
    allocator::check(allocator_allocate(arena, 999, 0, nullptr, &address));
    block = {as_address(address), 999, as_address(address)};
    block.write();
  }
  std::thread(allocator_arena_release, arena).join();
  for (const Patterned& block : blocks) {
    CHECK(block.is_intact());
    allocator_free(arena, as_pointer(block.address), nullptr);
  }
  return injection::stop();
}

size_t try_subject(std::string_view subject) {
  if (subject == "outliving") return try_outliving();
  if (subject == "idling") return try_idling();
  if (subject == "planner") return try_the_planner();
  return subject == "probe" ? try_the_probe() : try_an_arena(subject);
}

}  // namespace

int main(int argc, char** argv) {
  CHECK(argc == 4 || argc == 5);
  const std::string_view subject = argv[1], target = argc == 5 ? argv[4] : "";
  const injection::Plan plan{argv[2], argv[3] == std::string_view("onward"),
                             target == "unmapped" ? injection::Target::unmapped
                             : target == "taken"  ? injection::Target::taken_by_another_thread
                                                  : injection::Target::untouched};
  for (size_t number = 1;; ++number) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      injection::fail_at(number, plan);
      return try_subject(subject) != 0 ? 0 : kNothingFailed;
    }
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child);
    if (status == 0) continue;
    if (WIFEXITED(status) && WEXITSTATUS(status) == kNothingFailed) {
      std::printf("%zu\n", number - 1);
      return 0;
    }
    std::fprintf(stderr, "with call %zu failing, the run ended with status %d\n", number, status);
    return 1;
  }
}
