#include "injection.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <new>

#include "../native/harness.hpp"
#include "../native/patterns.hpp"

// The linker sends our objects' calls of NAME to __wrap_NAME, and __real_NAME to the C library.
extern "C" {
decltype(mmap) __real_mmap;
decltype(madvise) __real_madvise;
decltype(mprotect) __real_mprotect;
decltype(munmap) __real_munmap;
decltype(syscall) __real_syscall;
decltype(posix_memalign) __real_posix_memalign;
decltype(strdup) __real_strdup;
}

namespace injection {
namespace {

Plan current;
size_t first_failure;
std::atomic<bool> armed{false};
std::atomic<size_t> calls{0}, failures{0};
std::array<Patterned, 256> taken;
size_t taken_count = 0;

bool fails(std::string_view call) {
  if (!armed || (current.call != call && current.call != "any")) return false;
  const size_t number = ++calls;
  if (number < first_failure || (number > first_failure && !current.persists)) return false;
  ++failures;
  errno = ENOMEM;
  return true;
}

void* fail_to_replace(void* target, size_t size) {
  if (current.target == Target::unmapped) CHECK(__real_munmap(target, size) == 0);
  if (current.target == Target::taken_by_another_thread) {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    CHECK(__real_mmap(target, size, PROT_READ | PROT_WRITE, kFlags, -1, 0) == target);
    Patterned& theirs = taken.at(taken_count++);
    theirs = {allocator::core::as_address(target), size, taken_count};
    theirs.write();
  }
  errno = ENOMEM;
  return MAP_FAILED;
}

}  // namespace

void fail_at(size_t number, const Plan& plan) {
  current = plan;
  first_failure = number;
  armed = true;
}

size_t stop() {
  armed = false;
  return failures;
}

bool taken_targets_are_intact() {
  return std::all_of(taken.begin(), taken.end(), [](auto& theirs) { return theirs.is_intact(); });
}

}  // namespace injection

using injection::fail_to_replace;
using injection::fails;

extern "C" {

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  if (!fails("mmap")) return __real_mmap(address, size, protection, flags, file, offset);
  return (flags & MAP_FIXED) != 0 ? fail_to_replace(address, size) : MAP_FAILED;
}

int __wrap_madvise(void* address, size_t size, int advice) {
  return fails("madvise") ? -1 : __real_madvise(address, size, advice);
}

int __wrap_mprotect(void* address, size_t size, int protection) {
  return fails("mprotect") ? -1 : __real_mprotect(address, size, protection);
}

int __wrap_munmap(void* address, size_t size) {
  return fails("munmap") ? -1 : __real_munmap(address, size);
}

int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                          void* (*entry)(void*), void* context) {
  if (fails("pthread_create")) return EAGAIN;
  return __real_pthread_create(thread, attributes, entry, context);
}

/// The library makes no call with more than five arguments this way.
long __wrap_syscall(long number, long first, long second, long third, long fourth, long fifth) {
  if (number == SYS_membarrier && fails("membarrier")) return -1;
  if (number == SYS_mremap && fails("mremap")) {
    if ((fourth & MREMAP_FIXED) != 0) fail_to_replace(reinterpret_cast<void*>(fifth), third);
    return -1;
  }
  return __real_syscall(number, first, second, third, fourth, fifth);
}

int __wrap_posix_memalign(void** memory, size_t alignment, size_t size) {
  return fails("malloc") ? ENOMEM : __real_posix_memalign(memory, alignment, size);
}

char* __wrap_strdup(const char* text) { return fails("malloc") ? nullptr : __real_strdup(text); }
}

// These are replaced rather than wrapped, to reach the calls that the standard library makes for
// us.
void* operator new(size_t size, std::align_val_t alignment) {
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(alignment), size) != 0) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t size) { return operator new(size, std::align_val_t{16}); }
void* operator new[](size_t size) { return operator new(size); }
void* operator new(size_t size, const std::nothrow_t&) noexcept {
  return fails("malloc") ? nullptr : std::malloc(size);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t) noexcept { std::free(memory); }
