/* A user's own preloaded malloc. It marks its blocks, and stops the process if it gets another's.
 */
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void* __libc_memalign(size_t alignment, size_t size);
void __libc_free(void* block);

size_t other_malloc_calls;

struct Header {
  void* start;
  size_t size;
  uint64_t mark;
};

static struct Header* header_of(void* block) {
  struct Header* header = (struct Header*)block - 1;
  if (header->mark != (uintptr_t)block) abort();
  return header;
}

void* memalign(size_t alignment, size_t size) {
  const size_t padding = alignment < 32 ? 32 : alignment;
  char* start = size < SIZE_MAX / 4 ? __libc_memalign(padding, padding + size) : NULL;
  if (start == NULL) return errno = ENOMEM, NULL;
  ++other_malloc_calls;
  ((struct Header*)(start + padding))[-1] =
      (struct Header){start, size, (uintptr_t)start + padding};
  return start + padding;
}

void* malloc(size_t size) { return memalign(16, size); }
#ifndef WITHOUT_ALIGNED_ALLOC
void* aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
#endif
size_t malloc_usable_size(void* block) { return block ? header_of(block)->size : 0; }

int posix_memalign(void** block, size_t alignment, size_t size) {
  return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}

void free(void* block) {
  if (block != NULL) __libc_free(header_of(block)->start);
}

void* calloc(size_t count, size_t size) {
  void* block = malloc(count * size);
  return block ? memset(block, 0, count * size) : NULL;
}

void* realloc(void* block, size_t size) {
  void* copy = malloc(size);
  if (copy == NULL || block == NULL) return copy;
  const size_t old_size = header_of(block)->size;
  memcpy(copy, block, old_size < size ? old_size : size);
  free(block);
  return copy;
}
