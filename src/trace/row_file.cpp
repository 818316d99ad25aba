#include "trace/row_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/size.hpp"

namespace allocator::core {
namespace {

/// A stride is a multiple of every page size. The window is two strides, so that a row can straddle
/// them.
constexpr size_t kStride = 64 * KiB;

[[noreturn]] void fail() { throw std::system_error(errno, std::generic_category()); }

}  // namespace

RowFile::RowFile(const std::string& path) {
  // We unlink an old file, because truncating it would kill any process that still maps it.
  unlink(path.c_str());
  descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail();
}

RowFile::~RowFile() {
  if (window_ != nullptr) munmap(window_, 2 * kStride);
  close(descriptor_);
}

uint64_t RowFile::append(std::string_view row) {
  if (end_ + row.size() > padded_end_) advance();
  row.copy(window_ + (end_ - window_begin_), row.size());
  end_ += row.size();
  return end_ - row.size();
}

void RowFile::overwrite(uint64_t position, std::string_view text) {
  if (position < window_begin_) return write(position, text);
  text.copy(window_ + (position - window_begin_), text.size());
}

void RowFile::finish() {
  if (ftruncate(descriptor_, static_cast<off_t>(end_)) != 0) fail();
}

void RowFile::advance() {
  // We write the padding before mapping it, so that a full disk is an error here rather than a
  // signal later.
  write(padded_end_, std::string(kStride, '\n'));
  const uint64_t begin = saturating_subtract(padded_end_, kStride);
  void* window = mmap(nullptr, 2 * kStride, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                      static_cast<off_t>(begin));
  if (window == MAP_FAILED) fail();
  if (window_ != nullptr) munmap(window_, 2 * kStride);
  window_ = static_cast<char*>(window);
  window_begin_ = begin;
  padded_end_ += kStride;
}

void RowFile::write(uint64_t position, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written =
        pwrite(descriptor_, text.data(), text.size(), static_cast<off_t>(position));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail();
    position += written;
    text.remove_prefix(written);
  }
}

}  // namespace allocator::core
