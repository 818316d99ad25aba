// Reads the small files in which Linux describes a process. We avoid iostreams, whose set-up
// enlarges every process, and reading allocates no memory.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

namespace allocator::core::host {

/// The start of a file, or nothing.
class FileStart {
 public:
  explicit FileStart(const char* path) noexcept;
  explicit FileStart(int descriptor) noexcept { read_from(descriptor); }

  std::string_view text() const noexcept { return {bytes_, length_}; }
  /// The number that follows the first `label`.
  size_t number(size_t otherwise, std::string_view label = "") const noexcept;

 private:
  void read_from(int descriptor) noexcept;

  char bytes_[4096];
  size_t length_ = 0;
};

/// A file that a background thread reads again and again. Opening it each time would take the
/// lowest free descriptor from under the program, so it stays open at a high one. Not thread-safe.
class KeptFile {
 public:
  explicit KeptFile(std::string path) : path_(std::move(path)) {}

  /// Opens the file, unless this process has it open. A program may have closed every descriptor,
  /// and a forked child has its parent's.
  void keep_open() noexcept;
  FileStart read() noexcept;

 private:
  bool is_ours() const noexcept;

  std::string path_;
  int descriptor_ = -1;
  pid_t opener_ = 0;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

}  // namespace allocator::core::host
