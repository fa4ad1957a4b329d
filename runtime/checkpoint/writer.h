#pragma once

#include <memory>
#include <string>
#include <thread>

#include "common/seconds.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/tensor_file.h"

namespace allstep::detail {

/// Writes one checkpoint in the background.
///
/// Each rank writes its file and then a receipt for it. Rank 0 waits for the receipts and commits.
/// Receipts are files because a second thread must not call collectives, and this way a checkpoint
/// counts as soon as it is on disk. What fails draws a warning at once, and is tried again until
/// somebody has waited for it long enough.
class Writer {
 public:
  /// The thread owns all that it uses, since it is left behind if the file system hangs.
  struct Job {
    std::shared_ptr<const Directory> directory;
    TensorFile tensors;
    Manifest manifest;  ///< Without its files.
    std::filesystem::path partial;
    int rank = 0;
    int ranks = 1;
    int keep = 1;
    Seconds timeout{600};  ///< The limit of each wait for the file system.
  };

  explicit Writer(Job job);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  /// Commits if all is there to do so.
  ~Writer();

  /// Waits for this rank's file, and lets it fail for `patience` before a last try. Returns why it
  /// could not be written, or "".
  std::string wait_for_file(Seconds patience);
  /// Like wait_for_file(), but also waits for the commit. Missing receipts get `for_receipts` to
  /// appear.
  std::string wait_for_commit(Seconds patience, Seconds for_receipts);

  bool has_ended() const;
  /// Whether a wait has reached the timeout. Nothing is committed after that.
  bool is_stuck() const { return !timeout_message_.empty(); }

  /// Drops a writer without waiting for it, in a forked child, which lacks its thread.
  static void abandon(std::unique_ptr<Writer> writer);

 private:
  class Task;
  struct Stage;

  std::string wait_for(Stage& stage, Seconds patience, Seconds for_receipts);

  std::shared_ptr<Task> task_;
  std::string timeout_message_;
  std::thread thread_;
};

}  // namespace allstep::detail
