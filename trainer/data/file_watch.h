#pragma once

#include <sys/stat.h>

#include <atomic>
#include <chrono>
#include <string_view>

#include "trainer/report/files.h"

// What keeps a job from crashing, or from training on a mixture, when its data changes.
namespace allstep::trainer {

/// Remembers how a file was when it was opened. Any thread may ask.
class FileWatch {
 public:
  enum class State {
    Same,      ///< Or deleted, which does not affect those who have it open.
    Replaced,  ///< Another file has its name.
    Changed,
  };

  explicit FileWatch(const File& file);

  /// Looks at most once a millisecond, so it can be called for each sample.
  State state() const;
  /// Warns, once, of a change that cannot affect the job.
  void warn() const;
  [[noreturn]] void refuse_change() const;

 private:
  Path path_;
  struct stat opened_{};
  mutable std::atomic<State> state_ = State::Same;
  mutable std::atomic<std::chrono::steady_clock::time_point> next_look_{};
  mutable std::atomic<bool> warned_ = false;
};

/// Throws the error about a file that changed in mid-run.
[[noreturn]] void refuse_changed_file(const Path& file);

/// A mapped file that reads as zeros, instead of raising SIGBUS, once it is cut off or lost.
class GuardedMapping {
 public:
  struct Entry;

  explicit GuardedMapping(const File& file);
  GuardedMapping(const GuardedMapping&) = delete;
  GuardedMapping& operator=(const GuardedMapping&) = delete;
  ~GuardedMapping();

  std::string_view bytes() const { return mapped_.bytes(); }
  /// Whether any of what has been read was such zeros.
  bool lost() const;

 private:
  detail::MappedFile mapped_;
  Entry* entry_;
};

}  // namespace allstep::trainer
