#include "device/host_system.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdint>

namespace allocator::core::host {
namespace {

/// Gives the start of a file, or nothing. We avoid iostreams, whose set-up enlarges every process.
std::string read_text(const std::string& path) {
  char text[4096];
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  const ssize_t length = read(file, text, sizeof text);
  close(file);
  return std::string(text, static_cast<size_t>(std::max<ssize_t>(length, 0)));
}

size_t read_number(const std::string& path, size_t otherwise) {
  const std::string text = read_text(path);
  std::from_chars(text.data(), text.data() + text.size(), otherwise);
  return otherwise;
}

/// The tightest limit of our group and its ancestors, in the hierarchy whose line in
/// /proc/self/cgroup has `marker` before the path.
size_t cgroup_limit(const std::string& lines, const std::string& marker, const std::string& mount,
                    const char* file) {
  const size_t found = lines.find(marker);
  if (found == lines.npos) return SIZE_MAX;
  const size_t begin = found + marker.size();
  std::string group = lines.substr(begin, lines.find('\n', begin) - begin);
  size_t limit = SIZE_MAX;
  for (size_t end = group.size(); end != group.npos; end = group.rfind('/')) {
    group.resize(end);
    limit = std::min(limit, read_number(mount + group + file, SIZE_MAX));
  }
  return limit;
}

}  // namespace

size_t memory_bytes(const std::string& root) {
  const std::string lines = "\n" + read_text(root + "/proc/self/cgroup");
  const std::string mount = root + "/sys/fs/cgroup";
  return std::min({static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
                   cgroup_limit(lines, "\n0::", mount, "/memory.max"),
                   cgroup_limit(lines, ":memory:", mount + "/memory", "/memory.limit_in_bytes")});
}

bool has_huge_pages(size_t size) {
  const std::string folder = "/sys/kernel/mm/transparent_hugepage/";
  return read_number(folder + "hpage_pmd_size", 0) == size &&
         read_text(folder + "enabled").find("[never]") == std::string::npos &&
         prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

bool has_strict_overcommit() { return read_number("/proc/sys/vm/overcommit_memory", 0) == 2; }

size_t address_space_limit() noexcept {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? limit.rlim_cur
                                                                              : SIZE_MAX;
}

size_t max_mappings() { return read_number("/proc/sys/vm/max_map_count", 65530); }

}  // namespace allocator::core::host
