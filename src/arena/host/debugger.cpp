#include "arena/host/debugger.hpp"

#include <algorithm>
#include <cstring>

#include "base/sanitizers.hpp"

namespace allocator::core {
namespace {

// As floats of any width, both patterns are far from ordinary values.
constexpr unsigned char kGuardByte = 0xfd;
constexpr unsigned char kFreedByte = 0xfe;

/// Freed blocks are held up to this total. No more of one block is filled either, because the rest
/// of a huge one may never have been touched.
constexpr size_t kHeldBytes = 64 * MiB;

void fill(Interval addresses, unsigned char byte) {
  std::memset(as_pointer(addresses.begin), byte, addresses.size());
}

/// The first address that does not hold `byte`, or the end.
uintptr_t first_changed(Interval addresses, unsigned char byte) {
  const auto* bytes = static_cast<const unsigned char*>(as_pointer(addresses.begin));
  const auto* end = bytes + addresses.size();
  if (bytes == end || (*bytes == byte && std::memcmp(bytes, bytes + 1, end - bytes - 1) == 0)) {
    return addresses.end;
  }
  return as_address(std::find_if(bytes, end, [byte](unsigned char b) { return b != byte; }));
}

}  // namespace

std::string Debugger::Block::describe() const {
  const std::string owner = name_of(client);
  return "block #" + std::to_string(serial) + " of " + std::to_string(size) + " bytes at " +
         format_address(address) + (client == Client::direct ? "" : " (" + owner + ")");
}

Interval Debugger::Block::overwritten() const {
  return {address, address + (freed ? std::min(size, kHeldBytes) : 0)};
}

/// Unpoisons a block for a scope, so that AddressSanitizer lets us read and fill it.
class Debugger::Access {
 public:
  explicit Access(const Block& block) : block_(block) {
    asan::unpoison({block.address, block.guard().end});
  }
  ~Access() {
    asan::poison({block_.freed ? block_.address : block_.guard().begin, block_.guard().end});
  }

 private:
  const Block& block_;
};

void Debugger::watch(uintptr_t address, size_t size, Client client) {
  std::list<Block> node{{address, size, client, ++serial_, false}};
  index_.emplace(address, node.begin());
  const Access access(node.front());
  fill(node.front().guard(), kGuardByte);
  live_.splice(live_.end(), node);
}

void Debugger::hold(uintptr_t address) noexcept {
  const auto block = index_.find(address)->second;
  inspect(*block);
  block->freed = true;
  const Access access(*block);
  fill(block->overwritten(), kFreedByte);
  const size_t bytes = block->size + kGuard;
  hold_at_most(saturating_subtract(kHeldBytes, bytes));
  held_.splice(held_.end(), live_, block);
  held_bytes_ += bytes;
}

void Debugger::hold_at_most(size_t bytes) noexcept {
  for (; held_bytes_ > bytes; held_.pop_front()) {
    const Block& oldest = held_.front();
    inspect(oldest);
    held_bytes_ -= oldest.size + kGuard;
    index_.erase(oldest.address);
    blocks_.give_back(oldest.address);
  }
}

void Debugger::inspect_all() noexcept {
  for (const Block& block : live_) inspect(block);
  for (const Block& block : held_) inspect(block);
}

/// Restores the patterns that it finds changed, so that each fault is reported once.
void Debugger::inspect(const Block& block) noexcept {
  const auto expect = [&](Interval addresses, unsigned char byte, const char* fault) {
    const uintptr_t changed = first_changed(addresses, byte);
    if (changed == addresses.end) return;
    faults_.report([&] {
      return fault + (": offset " + std::to_string(changed - block.address)) + " of " +
             block.describe() + " was written";
    });
    fill(addresses, byte);
  };
  const Access access(block);
  expect(block.guard(), kGuardByte, "overrun");
  expect(block.overwritten(), kFreedByte, "write after free");
}

std::string Debugger::describe_held(uintptr_t address) const {
  const auto found = index_.find(address);
  return found != index_.end() && found->second->freed ? found->second->describe() : "";
}

std::string Debugger::describe_live() const {
  constexpr size_t kMostListed = 10;
  std::string text;
  size_t listed = 0;
  for (auto block = live_.begin(); block != live_.end() && listed < kMostListed;
       ++block, ++listed) {
    text += "\n  " + block->describe();
  }
  if (listed < live_.size()) text += "\n  and " + std::to_string(live_.size() - listed) + " more";
  return text;
}

}  // namespace allocator::core
