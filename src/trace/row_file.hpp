#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace allocator::core {

/// A text file that is whole at every moment, so that it survives a process that is killed. Its end
/// is mapped, and padded with blank lines until finish(). Failures are thrown as std::system_error.
class RowFile {
 public:
  /// Replaces any file at `path`.
  explicit RowFile(const std::string& path);
  RowFile(const RowFile&) = delete;
  RowFile& operator=(const RowFile&) = delete;
  /// Lets go of the file without changing it, as a forked child must.
  ~RowFile();

  /// Returns the position of `row`, which is far shorter than 64 KiB.
  uint64_t append(std::string_view row);
  void overwrite(uint64_t position, std::string_view text);
  void finish();

 private:
  void advance();
  void write(uint64_t position, std::string_view text);

  int descriptor_;
  char* window_ = nullptr;
  uint64_t window_begin_ = 0;
  uint64_t padded_end_ = 0;
  uint64_t end_ = 0;
};

}  // namespace allocator::core
