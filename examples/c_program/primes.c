/* Collects primes in an arena with a limit. No Python is involved. */
#include <allocator/allocator.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { BOUND = 10000000 };

static void check(allocator_status status) {
  if (status == ALLOCATOR_OK) return;
  fprintf(stderr, "%s\n", allocator_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  allocator_arena_options options = ALLOCATOR_ARENA_OPTIONS_INIT;
  options.limit = 32 << 20;
  allocator_arena* arena;
  check(allocator_arena_create(ALLOCATOR_CPU, &options, &arena));

  void* sieve;
  check(allocator_allocate_zeroed(arena, BOUND, 0, ALLOCATOR_STREAM_DEFAULT, &sieve));
  char* is_composite = sieve;
  void* primes = NULL;
  size_t count = 0, capacity = 0;
  for (uint64_t n = 2; n < BOUND; ++n) {
    if (is_composite[n]) continue;
    for (uint64_t multiple = n * n; multiple < BOUND; multiple += n) is_composite[multiple] = 1;
    if (count == capacity) {
      capacity += 4096;
      check(allocator_reallocate(arena, capacity * sizeof n, 0, ALLOCATOR_STREAM_DEFAULT, &primes));
    }
    ((uint64_t*)primes)[count++] = n;
  }
  printf("%zu primes, the last %" PRIu64 "\n", count, ((uint64_t*)primes)[count - 1]);

  /* A refusal changes nothing, so the program can go on. */
  void* too_much;
  if (allocator_allocate(arena, 24 << 20, 0, ALLOCATOR_STREAM_DEFAULT, &too_much) != ALLOCATOR_OK) {
    printf("refused: %s\n", allocator_last_error());
  }

  allocator_free(arena, sieve, ALLOCATOR_STREAM_DEFAULT);
  allocator_free(arena, primes, ALLOCATOR_STREAM_DEFAULT);
  allocator_stats stats = {.struct_size = sizeof stats};
  check(allocator_arena_stats(arena, &stats));
  printf("%" PRIu64 " bytes still live\n", stats.live_bytes);
  allocator_arena_release(arena);
  return EXIT_SUCCESS;
}
