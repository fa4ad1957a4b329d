#pragma once

#include <deque>
#include <optional>

#include "trainer/config/arguments.h"
#include "trainer/config/config.h"
#include "trainer/report/tensorboard.h"

namespace allstep::trainer {

/// The names in output.dir.
struct OutputPaths {
  Path folder;
  Path model = folder / "model.safetensors";
  Path signature = folder / "model.json";
  Path trained_job = folder / "model.job.toml";
  Path metrics = folder / "metrics.jsonl";
  /// Names the files that let another library open the model, such as config.json.
  Path exported = folder / "model.files";
  Path callback_journal = folder / "callback.log";
  Path trace = folder / "trace.json";
  Path predictions = folder / "predictions.csv";
  Path checkpoints = folder / "checkpoints";
  Path tensorboard = folder / "tensorboard";
  Path unpacked = folder / "unpacked";
  Path lock = folder / "job.lock";

  /// The files that `exported` names.
  std::vector<Path> exported_files() const;
};

/// Rank 0's hold on output.dir while the job trains.
class OutputFolder {
 public:
  /// Makes and locks the folder. Refuses one that a live job has, or whose files of our names we
  /// did not write, or are the job's inputs.
  OutputFolder(const Config& config, const Arguments& arguments);
  /// Opens the folder for the rank that has become rank 0 of a running job. The former rank 0 may
  /// live on, on a host that was cut off: it then keeps the lock, but no longer reaches the log.
  static OutputFolder take_over(const Config& config);

  /// Deletes what an earlier job wrote, but for its checkpoints, and nothing else.
  void clear();

  /// Records that these launches have had their --restart.
  void note(const std::vector<std::string>& launches);
  static bool has_seen(const OutputPaths& paths, const std::vector<std::string>& launches);

  /// Refuses to go on once the folder is gone, is another of the same name, or is read-only.
  void check_still_ours() const;

  /// Opens the logs as they were after `done` steps, when metrics.jsonl had `metrics_bytes`.
  void open_logs(std::int64_t done, std::int64_t metrics_bytes);
  /// Takes back the lines after the first `metrics_bytes`.
  void cut_metrics(std::int64_t metrics_bytes);
  /// What cannot be written is kept for the next time. Returns a warning when that begins.
  std::optional<std::string> log(const Record& record);
  /// Writes what was kept, or throws.
  void flush();
  std::int64_t metrics_bytes() const;

 private:
  OutputFolder(const Config& config, File lock);

  OutputPaths paths_;
  bool tensorboard_;
  File lock_;
  bool has_lock_ = true;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;
  std::deque<Record> unwritten_;
};

}  // namespace allstep::trainer
