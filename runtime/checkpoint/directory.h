#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/file_descriptor.h"
#include "runtime/checkpoint/formats/manifest.h"

namespace allstep::detail {

std::string checkpoint_name(std::int64_t step);

/// Throws an Error that names the file.
Manifest read_manifest(const std::filesystem::path& folder);

/// The folders of a checkpoint directory. Only rank 0 changes them.
///
/// A checkpoint is visible as step-N, and comes and goes by a rename. It is written as
/// step-N.partial-X, is step-N.old while another takes its place, and is set aside as
/// step-N.damaged. A symbolic link is the user's: it is read, and neither it nor its target is ever
/// deleted. One that is in the way becomes step-N.retired.
class Directory {
 public:
  explicit Directory(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path folder(std::int64_t step) const;
  std::filesystem::path partial(std::int64_t step, const std::string& token) const;

  /// Makes and locks the directory, and tidies up after a job that was killed.
  void take();
  /// The same within a running job, for the rank that has become its first. One that was given up
  /// on a lost host may still have the lock, which then serves until the next call.
  void take_over();

  /// Throws if the path no longer leads to the directory that it led to at the first call, or if
  /// this rank had its lock and another job has taken it.
  void require_same();
  /// Says so if the path leads elsewhere. Any thread may call it.
  std::optional<std::string> loss() const;

  /// The latest first.
  std::vector<std::int64_t> steps() const;
  std::optional<double> score(std::int64_t step) const;
  /// Reads every manifest.
  std::optional<std::int64_t> best() const;

  void commit(const std::filesystem::path& partial, std::int64_t step) const;
  void set_aside(std::int64_t step) const;
  /// Deletes all but the latest `keep` and the best.
  void prune(int keep) const;
  void clear() const;

  /// Deletes the files that allstep writes, and the folder if that leaves it empty.
  static void remove(const std::filesystem::path& folder);

 private:
  struct Entry {
    std::int64_t step;
    std::string suffix;
    std::filesystem::path path;
  };

  std::vector<Entry> entries() const;
  /// Returns false if another process has the lock for all that time.
  bool lock(std::chrono::milliseconds patience);
  void tidy() const;
  void retire(std::int64_t step) const;
  /// Reads a manifest only once, which serves the rank that changes them.
  std::optional<double> known_score(std::int64_t step) const;
  void forget_score(std::int64_t step) const;

  std::filesystem::path path_;
  FileDescriptor held_;  ///< While it is open, no other directory can get its inode.
  FileDescriptor lock_;
  mutable std::mutex scores_mutex_;
  mutable std::map<std::int64_t, std::optional<double>> scores_;
};

}  // namespace allstep::detail
