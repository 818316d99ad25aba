/* A preloaded library that watches memory as MPI and UCX do. It remembers registered pages until
 * their addresses pass through munmap, madvise or mremap. Its mremap has the fault of UCX 1.13: the
 * kernel gets `stray_target` in place of the fifth argument. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void* stray_target;

/* A registered page holds a stamp. If that is gone, another page is behind the address. */
static struct {
  uint64_t* address;
  uint64_t stamp;
} entries[1 << 16];
static size_t entry_count;
static size_t overwritten_count;
static uint64_t last_stamp;

static void invalidate(void* start, size_t size) {
  for (size_t i = entry_count; i-- > 0;) {
    if ((uintptr_t)entries[i].address - (uintptr_t)start < size)
      entries[i] = entries[--entry_count];
  }
}

/* Registers each multiple of 1 MiB within the block. */
void register_block(char* start, size_t size) {
  const size_t step = 1 << 20;
  invalidate(start, size);
  for (size_t offset = -(uintptr_t)start % step; offset + 8 <= size; offset += step) {
    entries[entry_count].address = (uint64_t*)(start + offset);
    *entries[entry_count].address = entries[entry_count].stamp = ++last_stamp;
    ++entry_count;
  }
}

size_t count_entries(void) { return entry_count; }

size_t count_stale_entries(void) {
  size_t stale = overwritten_count;
  for (size_t i = 0; i < entry_count; ++i) stale += *entries[i].address != entries[i].stamp;
  return stale;
}

int munmap(void* start, size_t size) {
  invalidate(start, size);
  return (int)syscall(SYS_munmap, start, size);
}

int madvise(void* start, size_t size, int advice) {
  if (advice == MADV_DONTNEED) invalidate(start, size);
  return (int)syscall(SYS_madvise, start, size, advice);
}

void* mremap(void* start, size_t size, size_t new_size, int flags, ...) {
  invalidate(start, size);
  return (void*)syscall(SYS_mremap, start, size, new_size, flags, stray_target);
}

/* A move replaces the pages at its target too. Their new owner hides that by writing to them, so it
 * is counted here, where real libraries do not look. */
long syscall(long number, ...) {
  long words[5];
  va_list rest;
  va_start(rest, number);
  for (int i = 0; i < 5; ++i) words[i] = va_arg(rest, long);
  va_end(rest);
  if (number == SYS_mremap && (words[3] & MREMAP_FIXED) != 0) {
    const size_t before = entry_count;
    invalidate((void*)words[4], (size_t)words[2]);
    overwritten_count += before - entry_count;
  }
  long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
  return next(number, words[0], words[1], words[2], words[3], words[4]);
}
