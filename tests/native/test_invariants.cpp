// The tests' build checks the core's assertions, and the list of clients is open.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "arena/arena.hpp"
#include "device/host_backend.hpp"
#include "harness.hpp"

using namespace allocator::core;

namespace {

template <typename Action>
bool aborts(Action action) {
  const pid_t child = fork();
  if (child == 0) {
    action();
    _exit(0);
  }
  int status = 0;
  CHECK(waitpid(child, &status, 0) == child);
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
}

}  // namespace

TEST(a_broken_invariant_stops_the_process_at_either_level) {
  HostBackend backend;
  Heap heap(backend, {});
  Range* range = heap.take({4 * MiB, 64, Effort::grow}, Zone::large)->range;
  CHECK(!aborts([&] { heap.release_idle(false); }));
  CHECK(aborts([&] {
    heap.give_back(range);
    heap.give_back(range);
  }));
  CHECK(aborts([&] {
    range->region->clear(&PageBits::backed, {0, 1});
    heap.release_idle(false);
  }));
}

TEST(a_new_client_gets_statistics_of_its_own) {
  const Client client = client_named("a new framework");
  CHECK(client == client_named("a new framework") && client != client_named("another"));
  CHECK(name_of(client) == std::string("a new framework"));
  Arena* arena = Arena::create(ALLOCATOR_CPU, ALLOCATOR_ARENA_OPTIONS_INIT, open_backend(0));
  for (int i = 0; i < 3; ++i) arena->free(arena->allocate({1000, 64, client}));
  CHECK(arena->usage(client).allocated_bytes == 3000);
  CHECK(arena->usage(Client::direct).allocations == 0);
  arena->release();
  CHECK(contains(thrown_by<Error>([] {
                   for (size_t i = 0; i < kMostClients; ++i) client_named(std::to_string(i));
                 }),
                 "32 clients"));
}
