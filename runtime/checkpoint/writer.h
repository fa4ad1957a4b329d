#pragma once

#include <atomic>
#include <future>
#include <thread>

#include "collectives/communicator.h"
#include "runtime/checkpoint/directory.h"
#include "runtime/checkpoint/snapshot.h"

namespace allstep::detail {

/// Writes one checkpoint in the background.
///
/// Each rank writes its file and then a receipt for it. Rank 0 waits for the receipts and commits.
/// They are files because a second thread must not call collectives, and this way a checkpoint
/// counts as soon as it is on disk.
class Writer {
 public:
  struct Job {
    const Directory& directory;
    const Snapshot& snapshot;
    std::filesystem::path partial;
    std::int64_t step;
    std::optional<double> score;
    int rank;
    int ranks;
    int keep;
  };

  explicit Writer(Job job);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer();

  /// Waits for this rank's file. Returns why it could not be written, or "".
  std::string wait_for_file();
  /// Gives missing receipts so much longer. Returns why there was no commit, or "".
  std::string wait_for_commit(Seconds patience);

 private:
  void write_file() const;
  std::vector<Manifest::File> collect_receipts() const;
  void commit() const;

  Job job_;
  std::promise<std::string> file_written_;
  std::shared_future<std::string> file_outcome_ = file_written_.get_future();
  std::atomic<double> deadline_;
  std::string commit_outcome_;
  std::thread thread_;
};

}  // namespace allstep::detail
