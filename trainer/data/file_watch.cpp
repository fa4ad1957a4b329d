#include "trainer/data/file_watch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "collectives/diagnosis.h"

namespace allstep::trainer {

/// The signal handler walks the entries without a lock, so they are reused and never freed.
struct GuardedMapping::Entry {
  std::atomic<char*> begin = nullptr;
  std::atomic<std::size_t> size = 0;
  std::atomic<bool> lost = false;
  Entry* next = nullptr;
  Entry* next_unused = nullptr;
};

namespace {

// A process has one handler for a signal, and so one list.
std::atomic<GuardedMapping::Entry*> all_mappings = nullptr;
GuardedMapping::Entry* unused_mappings = nullptr;
std::mutex mappings_mutex;
struct sigaction earlier_bus_action{};

bool replace_with_zeros(const void* fault) {
  for (GuardedMapping::Entry* entry = all_mappings; entry != nullptr; entry = entry->next) {
    char* begin = entry->begin;
    const std::size_t size = entry->size;
    const auto offset =
        reinterpret_cast<std::uintptr_t>(fault) - reinterpret_cast<std::uintptr_t>(begin);
    if (begin == nullptr || offset >= size || begin != entry->begin) continue;
    entry->lost = true;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    return ::mmap(begin, size, PROT_READ, kFlags, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  const bool fault = info->si_code > 0;
  if (!fault || !replace_with_zeros(info->si_addr)) {
    // Leave it to the earlier handler. A fault recurs on return; a sent signal must be repeated.
    ::sigaction(signal, &earlier_bus_action, nullptr);
    if (!fault) ::raise(signal);
  }
  errno = saved_errno;
}

GuardedMapping::Entry* claim_entry() {
  const std::scoped_lock lock(mappings_mutex);
  if (all_mappings == nullptr) {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGBUS, &action, &earlier_bus_action);
  }
  GuardedMapping::Entry* entry = unused_mappings;
  if (entry != nullptr) {
    unused_mappings = entry->next_unused;
    return entry;
  }
  entry = new GuardedMapping::Entry;
  entry->next = all_mappings;
  all_mappings = entry;
  return entry;
}

}  // namespace

FileWatch::FileWatch(const File& file) {
  std::error_code error;
  path_ = std::filesystem::absolute(file.path(), error);
  ::fstat(file.descriptor(), &opened_);
}

FileWatch::State FileWatch::state() const {
  const auto now = std::chrono::steady_clock::now();
  if (state_ != State::Same || now < next_look_.load()) return state_;
  struct stat seen{};
  const bool present = ::stat(path_.c_str(), &seen) == 0;
  // A look can take milliseconds on a network's file system, and must not become most of the work.
  const auto after = std::chrono::steady_clock::now();
  next_look_ =
      after + std::clamp<std::chrono::steady_clock::duration>(
                  50 * (after - now), std::chrono::milliseconds(1), std::chrono::seconds(1));
  if (!present) return state_;
  if (seen.st_ino != opened_.st_ino || seen.st_dev != opened_.st_dev) {
    state_ = State::Replaced;
  } else if (seen.st_size != opened_.st_size || seen.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
             seen.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    state_ = State::Changed;
  }
  return state_;
}

void FileWatch::warn() const {
  if (warned_.exchange(true)) return;
  detail::warn(
      printable(short_path(path_)) +
      " has changed. This job goes on with what it held before, and needs that to resume.");
}

void FileWatch::refuse_change() const { refuse_changed_file(path_); }

void refuse_changed_file(const Path& file) {
  refuse(short_path(file), " was changed, cut off or lost while this job was reading it.\n",
         "A job resumes only with the data that it began with.");
}

GuardedMapping::GuardedMapping(const File& file)
    : mapped_(file, detail::MappedFile::Access::ReadOnly), entry_(claim_entry()) {
  entry_->lost = false;
  entry_->size = mapped_.bytes().size();
  entry_->begin = mapped_.data();
}

GuardedMapping::~GuardedMapping() {
  entry_->begin = nullptr;
  const std::scoped_lock lock(mappings_mutex);
  entry_->next_unused = unused_mappings;
  unused_mappings = entry_;
}

bool GuardedMapping::lost() const { return entry_->lost; }

}  // namespace allstep::trainer
