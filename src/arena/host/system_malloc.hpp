#pragma once

#include <cstddef>

namespace allocator::core {

/// Keeps glibc's malloc behaving as it would if it still saw the blocks that hooks take from it.
/// Neither call harms any other malloc. Not thread-safe.
class SystemMalloc {
 public:
  /// glibc stops returning memory to the kernel at every turn only once it has freed a large block.
  /// So it is given one of this size to free. Unlike mallopt, that respects the user's settings.
  void note_free(size_t size) noexcept;

  /// malloc would have put our blocks in its own free memory. So each time the arena has grown by a
  /// good share, malloc is asked to release that memory.
  void note_growth(size_t reserved_bytes) noexcept;

 private:
  size_t next_shown_size_ = 0;
  size_t next_trim_at_ = 0;
};

}  // namespace allocator::core
