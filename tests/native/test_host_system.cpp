#include <filesystem>
#include <fstream>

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
