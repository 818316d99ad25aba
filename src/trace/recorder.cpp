#include "trace/recorder.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <system_error>

#include "base/error.hpp"

namespace allocator::core {
namespace {

constexpr std::string_view kHeader = "id,lower,upper,size,alignment,framework,thread,stream,site\n";

/// The `upper` of a block that has not been freed. A real one is padded to the same width.
constexpr std::string_view kNever = "999999999999";

std::string with_process_id(std::string path) {
  const size_t name = path.rfind('/') + 1, dot = path.rfind('.');
  return path.insert(dot != path.npos && dot > name ? dot : path.size(),
                     "." + std::to_string(getpid()));
}

}  // namespace

Recorder::Recorder(std::string path, Role role, DescribeSite describe_site)
    : path_(std::move(path)), role_(role), describe_site_(describe_site) {
  if (role != Role::worker) attempt([&] { open(); });
  if (error_ != 0) reject(path_ + ": " + std::generic_category().message(error_));
}

/// An allocation must not fail for the sake of its trace.
template <typename Action>
void Recorder::attempt(Action action) noexcept {
  try {
    action();
  } catch (const std::system_error& error) {
    error_ = error.code().value();
  } catch (const std::bad_alloc&) {
    error_ = ENOMEM;
  }
}

void Recorder::allocated(uintptr_t address, const Request& request) noexcept {
  if (error_ != 0 || (!file_ && role_ != Role::worker)) return;
  attempt([&] {
    if (!file_) open();
    row_.clear();
    add_field(blocks_++);
    add_field(time_++);
    const size_t upper = row_.size();
    row_.append(kNever) += ',';
    add_field(request.size);
    request.alignment > ALLOCATOR_MIN_ALIGNMENT ? add_field(request.alignment)
                                                : row_.push_back(',');
    row_.append(name_of(request.client)) += ',';
    add_field(static_cast<uint64_t>(syscall(SYS_gettid)));
    add_field(as_address(request.stream));
    add_site();
    live_[address] = file_->append(row_ += '\n') + upper;
  });
}

void Recorder::freed(uintptr_t address) noexcept {
  const auto block = live_.extract(address);
  if (block.empty()) return;  // The block is older than the recording.
  attempt([&] { write_upper(block.mapped()); });
  ++time_;
}

void Recorder::forked() noexcept {
  file_.reset();
  live_.clear();
  blocks_ = time_ = 0;
  error_ = 0;
  if (role_ == Role::parent) role_ = Role::worker;
}

int Recorder::finish() noexcept {
  if (!file_) return error_;
  attempt([&] {
    for (const auto& [address, position] : live_) write_upper(position);
    file_->finish();
  });
  return error_;
}

void Recorder::open() {
  file_.emplace(role_ == Role::worker ? with_process_id(path_) : path_);
  file_->append(kHeader);
}

void Recorder::add_field(uint64_t number) {
  char digits[20];
  row_.append(digits, std::to_chars(digits, std::end(digits), number).ptr) += ',';
}

void Recorder::add_site() {
  char text[1024];
  const std::string_view site(text, describe_site_(text, sizeof text));
  // A spreadsheet would run such a site as a formula, so it goes between an apostrophe and a tab,
  // as allocator/planning/_escaping.py explains. A site has no control characters of its own.
  const size_t start = site.find_first_not_of(' ');
  const bool is_formula =
      start != site.npos && std::string_view("=+-@").find(site[start]) != site.npos;
  if (!is_formula && site.find_first_of(",;\"") == site.npos) {
    row_ += site;
    return;
  }
  row_ += is_formula ? "\"'" : "\"";
  for (const char c : site.substr(start)) row_.append(c == '"' ? 2 : 1, c);
  row_ += is_formula ? "\t\"" : "\"";
}

void Recorder::write_upper(uint64_t position) {
  const std::string digits = std::to_string(time_);
  file_->overwrite(position, std::string(kNever.size() - digits.size(), ' ') + digits);
}

}  // namespace allocator::core
