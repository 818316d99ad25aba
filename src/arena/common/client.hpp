// A client is whoever asked for a block: a direct caller, or a hook for NumPy, PyTorch and so on.
// Arenas keep statistics for each. A hook adds its own client, so the core lists none of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace allocator::core {

enum class Client : uint32_t { direct };

/// Every thread cache has counters for this many.
constexpr size_t kMostClients = 32;

/// Gives the client with this name, and adds it if it is new. It may be called from any thread, and
/// while the library loads.
Client client_named(std::string_view name);

/// Null if there is no such client.
const char* name_of(Client client) noexcept;

}  // namespace allocator::core
