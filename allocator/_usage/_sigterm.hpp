// Reports when SIGTERM is about to end the process, and then lets it do so.
//
// A handler written in Python would not run until a long native call had returned, and the program
// could see it. This one stands in only for the default action, and waits for a bounded time.
#pragma once

#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include <string>
#include <vector>

#include "_usage/_sampler.hpp"

namespace usage {

enum class Phase { running, exiting, terminating };

inline std::atomic<Phase> phase{Phase::running};
/// A child that native code forked has the handler too, but no record of its own.
inline pid_t recorded_process = 0;

/// The command that prints the report. Only the main process has one.
inline std::vector<char*>& reporter = *new std::vector<char*>;
inline posix_spawn_file_actions_t to_first_stderr;
inline int first_stderr = -1;
inline struct stat first_stderr_status;

/// Standard error as it was at the start, since pytest and others redirect it while they run.
inline int report_file() noexcept {
  struct stat now;
  const bool is_intact = fstat(first_stderr, &now) == 0 &&
                         now.st_dev == first_stderr_status.st_dev &&
                         now.st_ino == first_stderr_status.st_ino;
  return is_intact ? first_stderr : STDERR_FILENO;
}

inline void set_reporter(const std::vector<std::string>& command) {
  for (const std::string& word : command) reporter.push_back(strdup(word.c_str()));
  reporter.push_back(nullptr);
  first_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
  fstat(first_stderr, &first_stderr_status);
  posix_spawn_file_actions_init(&to_first_stderr);
  posix_spawn_file_actions_adddup2(&to_first_stderr, first_stderr, STDERR_FILENO);
}

template <typename Condition>
void wait_until(int most_milliseconds, Condition is_done) noexcept {
  const timespec millisecond{0, 1000000};
  for (int i = 0; i < most_milliseconds && !is_done(); ++i) nanosleep(&millisecond, nullptr);
}

inline void run_reporter() noexcept {
  pid_t child;
  const auto* redirect = report_file() == first_stderr ? &to_first_stderr : nullptr;
  if (posix_spawn(&child, reporter[0], redirect, nullptr, reporter.data(), environ) != 0) return;
  wait_until(3000, [&] { return waitpid(child, nullptr, WNOHANG) != 0; });
}

inline void on_sigterm(int) noexcept {
  if (getpid() == recorded_process) {
    const Phase before = phase.exchange(Phase::terminating);
    while (before == Phase::terminating) pause();  // Another thread is ending the process.
    if (before == Phase::running) {
      // No answer comes if this thread was interrupted inside the arena's lock. The last sample
      // then serves.
      sampler.request_sample();
      wait_until(500, [] { return sampler.has_answered(); });
      if (!reporter.empty()) run_reporter();
    }
  }
  signal(SIGTERM, SIG_DFL);
  raise(SIGTERM);  // It is delivered as this handler returns.
}

inline void replace_default_sigterm() noexcept {
  struct sigaction action;
  sigaction(SIGTERM, nullptr, &action);
  // The default action does not end process 1, the first in a container.
  if (action.sa_handler != SIG_DFL || getpid() == 1) return;
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART;
  sigfillset(&action.sa_mask);
  sigaction(SIGTERM, &action, nullptr);
}

/// Returns whether the caller is the one to finish this process's record. It does not return while
/// SIGTERM is being handled, so that the exit status stays the signal's.
inline bool begin_exit() noexcept {
  if (getpid() != recorded_process) return false;
  Phase before = Phase::running;
  if (phase.compare_exchange_strong(before, Phase::exiting)) return true;
  while (before == Phase::terminating) pause();
  return false;
}

inline void reset_after_fork() noexcept {
  sampler.reset_after_fork();
  phase = Phase::running;
  reporter.clear();
  if (report_file() == first_stderr) close(first_stderr);
  first_stderr = -1;
}

}  // namespace usage
