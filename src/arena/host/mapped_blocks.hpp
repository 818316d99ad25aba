#pragma once

#include "arena/common/request.hpp"
#include "arena/heap/pages.hpp"
#include "arena/host/span.hpp"

namespace allocator::core {

/// Gives a block a mapping of its own, as glibc does. Under `ulimit -v` that is the only way to
/// grow a large block without addresses for two copies of it. Such a span has no range.
/// Not thread-safe.
class MappedBlocks {
 public:
  MappedBlocks(Pages& pages, Backend& backend) : pages_(pages), backend_(backend) {}

  /// Whether `request` should get a mapping.
  bool suits(const Request& request) const noexcept;

  /// Both set the span's address and size, and prepare AddressMap for it. New memory holds zeros.
  Refusal take(Span& span, const Request& request) noexcept;
  Refusal resize(Span& span, const Request& request) noexcept;
  void give_back(const Span& span) noexcept;

 private:
  Pages& pages_;
  Backend& backend_;
};

}  // namespace allocator::core
