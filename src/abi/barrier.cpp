#include "abi/barrier.hpp"

#include <pthread.h>

#include <cstdlib>
#include <new>

namespace allocator::core {
namespace {

/// Each thread's last message. It uses a key, because a thread_local string would be destroyed
/// before other libraries' exit handlers have made their last calls.
class LastError {
 public:
  const char* get() const noexcept {
    const void* message = usable_ ? pthread_getspecific(key_) : nullptr;
    return message != nullptr ? static_cast<const char*>(message) : "";
  }

  void set(const char* message) const noexcept {
    if (!usable_) return;
    void* previous = pthread_getspecific(key_);
    char* copy = strdup(message);
    if (copy == nullptr) copy = no_room_;
    discard(pthread_setspecific(key_, copy) == 0 ? previous : copy);
  }

 private:
  static void discard(void* message) noexcept {
    if (message != no_room_) std::free(message);
  }

  static inline char no_room_[] = "the system refused memory, even for the message of an error";
  pthread_key_t key_{};
  bool usable_ = pthread_key_create(&key_, discard) == 0;
};

const LastError last_error;

}  // namespace

allocator_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    last_error.set(error.what());
    return error.status();
  } catch (const std::bad_alloc&) {
    last_error.set("the system refused memory for the arena's own tables");
    return ALLOCATOR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error.set(error.what());
    return ALLOCATOR_INTERNAL_ERROR;
  }
}

}  // namespace allocator::core

const char* allocator_last_error(void) { return allocator::core::last_error.get(); }

const char* allocator_version(void) { return ALLOCATOR_VERSION; }
