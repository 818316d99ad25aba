#include <filesystem>
#include <fstream>

#include "arena/host/memory_pressure.hpp"
#include "device/host_system.hpp"
#include "harness.hpp"

using allocator::core::host::memory_bytes;

namespace {

void write(const std::filesystem::path& path, const char* text) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

}  // namespace

// These write into the working directory, which is a fresh one.

TEST(memory_is_the_tightest_cgroup_v2_limit_on_the_way_to_the_root) {
  const size_t physical = memory_bytes(".");
  write("proc/self/cgroup", "0::/pod/container\n");
  write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  CHECK(memory_bytes(".") == physical);
  write("sys/fs/cgroup/pod/memory.max", "2000000\n");
  CHECK(memory_bytes(".") == 2000000);
}

TEST(memory_follows_a_cgroup_v1_limit_that_is_mounted_as_the_root) {
  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n0::/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000000\n");
  CHECK(memory_bytes(".") == 3000000);
}

TEST(a_cgroup_is_over_a_threshold_only_by_what_the_kernel_cannot_drop) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "10000\n");
  write("sys/fs/cgroup/job/memory.current", "9900\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 300\nactive_file 100\n");
  auto group = allocator::core::host::tightest_cgroup(".");
  CHECK(group->bytes_over(9000) == 500 && group->bytes_over(9600) == 0);
}

TEST(idle_pages_must_go_when_the_cgroup_nears_its_limit) {
  write("proc/self/cgroup", "4:memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "10000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "8000\n");
  allocator::core::host::ProcessMemory process(".");
  allocator::core::MemoryPressure pressure(process);
  pressure.sample();
  CHECK(pressure.excess(0, 0, 1) == 0);
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "9700\n");
  CHECK(pressure.excess(0, 0, 2) == 700);
}
