#include "device/host_system.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/size.hpp"

namespace allocator::core::host {
namespace {

constexpr const char* kHugePageSetting = "/sys/kernel/mm/transparent_hugepage/enabled";

size_t physical_bytes() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * page_size(); }

}  // namespace

Cgroup::Cgroup(const std::string& folder, bool is_version_2, size_t limit)
    : limit_(limit),
      is_version_2_(is_version_2),
      usage_file_(folder + (is_version_2 ? "/memory.current" : "/memory.usage_in_bytes")),
      statistics_file_(folder + "/memory.stat") {}

void Cgroup::keep_open() noexcept {
  usage_file_.keep_open();
  statistics_file_.keep_open();
}

size_t Cgroup::bytes_over(size_t threshold) noexcept {
  const size_t usage = usage_file_.read().number(0);
  if (usage <= threshold) return 0;
  const FileStart statistics = statistics_file_.read();
  const size_t cache =
      statistics.number(0, is_version_2_ ? "\ninactive_file " : "\ntotal_inactive_file ") +
      statistics.number(0, is_version_2_ ? "\nactive_file " : "\ntotal_active_file ");
  return saturating_subtract(usage - threshold, cache);
}

std::optional<Cgroup> tightest_cgroup(const std::string& root) {
  const std::string lines =
      std::string("\n").append(FileStart((root + "/proc/self/cgroup").c_str()).text());
  std::optional<Cgroup> tightest;
  for (const bool is_version_2 : {true, false}) {
    const std::string_view marker = is_version_2 ? "\n0::" : ":memory:";
    const size_t found = lines.find(marker);
    if (found == lines.npos) continue;
    const size_t begin = found + marker.size();
    std::string group = lines.substr(begin, lines.find('\n', begin) - begin);
    for (size_t end = group.size(); end != group.npos; end = group.rfind('/')) {
      group.resize(end);
      const std::string folder = root + "/sys/fs/cgroup" + (is_version_2 ? "" : "/memory") + group;
      const std::string file = folder + (is_version_2 ? "/memory.max" : "/memory.limit_in_bytes");
      const size_t limit = FileStart(file.c_str()).number(SIZE_MAX);
      if (limit < (tightest ? tightest->limit() : physical_bytes()))
        tightest.emplace(folder, is_version_2, limit);
    }
  }
  return tightest;
}

size_t memory_bytes(const std::string& root) {
  const std::optional<Cgroup> group = tightest_cgroup(root);
  return group ? group->limit() : physical_bytes();
}

ProcessMemory& ProcessMemory::instance() {
  static ProcessMemory* const memory = [] {
    auto* made = new ProcessMemory("");
    made->keep_open();
    return made;
  }();
  return *memory;
}

ProcessMemory::ProcessMemory(const std::string& root)
    : statm_(root + "/proc/self/statm"), cgroup_(tightest_cgroup(root)) {}

void ProcessMemory::keep_open() noexcept {
  statm_.keep_open();
  if (cgroup_) cgroup_->keep_open();
}

size_t ProcessMemory::resident_bytes() noexcept {
  return statm_.read().number(0, " ") * page_size();
}

long page_faults() noexcept {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

size_t page_size() noexcept { return static_cast<size_t>(getpagesize()); }

bool has_huge_pages(size_t size) {
  return FileStart("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").number(0) == size &&
         FileStart(kHugePageSetting).text().find("[never]") == std::string::npos &&
         prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

bool are_huge_pages_default() {
  return FileStart(kHugePageSetting).text().find("[always]") != std::string::npos;
}

bool has_strict_overcommit() { return FileStart("/proc/sys/vm/overcommit_memory").number(0) == 2; }

size_t address_space_limit() noexcept {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur
                                                                              : SIZE_MAX;
}

size_t max_mappings() { return FileStart("/proc/sys/vm/max_map_count").number(65530); }

}  // namespace allocator::core::host
