#include "arena/common/client.hpp"

#include <atomic>
#include <memory>
#include <string>

#include "base/error.hpp"

namespace allocator::core {
namespace {

/// Entries are only ever added, and without a lock, so that a fork cannot catch one half made.
std::atomic<const char*> client_names[kMostClients] = {"direct"};

}  // namespace

Client client_named(std::string_view name) {
  auto copy = std::make_unique<char[]>(name.size() + 1);
  name.copy(copy.get(), name.size());
  for (size_t i = 0; i < kMostClients; ++i) {
    const char* found = nullptr;
    if (client_names[i].compare_exchange_strong(found, copy.get())) found = copy.release();
    if (found == name) return static_cast<Client>(i);
  }
  reject("a process can have " + std::to_string(kMostClients) + " clients");
}

const char* name_of(Client client) noexcept {
  const auto index = static_cast<size_t>(client);
  return index < kMostClients ? client_names[index].load() : nullptr;
}

}  // namespace allocator::core
