#include "device/host_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

namespace allocator::core::host {

FileStart::FileStart(const char* path) noexcept {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  read_from(descriptor);
  close(descriptor);
}

void FileStart::read_from(int descriptor) noexcept {
  length_ = static_cast<size_t>(std::max<ssize_t>(pread(descriptor, bytes_, sizeof bytes_, 0), 0));
}

size_t FileStart::number(size_t otherwise, std::string_view label) const noexcept {
  const size_t found = text().find(label);
  if (found != text().npos)
    std::from_chars(bytes_ + found + label.size(), bytes_ + length_, otherwise);
  return otherwise;
}

void KeptFile::keep_open() noexcept {
  const bool is_open = is_ours();
  if (opener_ == getpid() && (is_open || descriptor_ < 0)) return;
  if (is_open) close(descriptor_);
  opener_ = getpid();
  descriptor_ = -1;
  const int low = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (low < 0) return;
  struct stat status{};
  fstat(low, &status);
  device_ = status.st_dev;
  inode_ = status.st_ino;
  for (int least = 512; least > 8 && descriptor_ < 0; least /= 4)
    descriptor_ = fcntl(low, F_DUPFD_CLOEXEC, least);
  close(low);
}

FileStart KeptFile::read() noexcept {
  keep_open();
  return FileStart(descriptor_);
}

bool KeptFile::is_ours() const noexcept {
  struct stat status{};
  return descriptor_ >= 0 && fstat(descriptor_, &status) == 0 && status.st_dev == device_ &&
         status.st_ino == inode_;
}

}  // namespace allocator::core::host
