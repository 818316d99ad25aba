#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "arena/common/observer.hpp"
#include "trace/row_file.hpp"

namespace allocator::core {

/// Writes a row of CSV for each block as it is allocated, and fills in its `upper` when it is
/// freed. Time is the index of the event. Its own memory follows the number of live blocks.
class Recorder final : public Observer {
 public:
  /// Writes up to `capacity` bytes of UTF-8 that say where this thread is, and returns how many.
  using DescribeSite = size_t (*)(char* text, size_t capacity);

  enum class Role {
    alone,   ///< writes to the path; a forked child writes nothing
    parent,  ///< writes to the path; a forked child becomes a worker
    worker,  ///< if it sees a block, writes to the path with its process id before the suffix
  };

  Recorder(std::string path, Role role, DescribeSite describe_site);

  void allocated(uintptr_t address, const Request& request) noexcept override;
  void freed(uintptr_t address) noexcept override;
  void forked() noexcept override;

  /// Ends the lives that are left. Returns the errno that cut the recording short, or zero.
  int finish() noexcept;

 private:
  template <typename Action>
  void attempt(Action action) noexcept;
  void open();
  void add_field(uint64_t number);
  void add_site();
  void write_upper(uint64_t position);

  const std::string path_;
  Role role_;
  const DescribeSite describe_site_;
  std::optional<RowFile> file_;
  /// For each live block, the position of its `upper`.
  std::unordered_map<uintptr_t, uint64_t> live_;
  std::string row_;
  uint64_t blocks_ = 0;
  uint64_t time_ = 0;
  int error_ = 0;
};

}  // namespace allocator::core
