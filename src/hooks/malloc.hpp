// Serves requests that were meant for malloc. They may come from any code at any moment, even from
// the core itself, and their callers may not check for null.
#pragma once

#include "arena/common/request.hpp"
#include "preload/preload.hpp"

namespace allocator::core {

/// The request's alignment may be any number that a caller of malloc's relatives passes.
preload::Answer serve_malloc(Request request) noexcept;

/// Returns false, and does nothing, if the block is not an arena's.
bool serve_free(Client client, void* block) noexcept;

}  // namespace allocator::core
