#pragma once

#include <stdexcept>
#include <string>

#include "allocator/allocator.h"

namespace allocator::core {

/// How the core fails. The C ABI turns it into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(allocator_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  allocator_status status() const noexcept { return status_; }

 private:
  allocator_status status_;
};

[[noreturn]] inline void reject(const std::string& message) {
  throw Error(ALLOCATOR_INVALID_ARGUMENT, message);
}

}  // namespace allocator::core
