#pragma once

#include <optional>

#include "trainer/config/config.h"
#include "trainer/report/tensorboard.h"

namespace allstep::trainer {

/// The names in output.dir.
struct OutputPaths {
  Path folder;
  Path model = folder / "model.safetensors";
  Path signature = folder / "model.json";
  Path metrics = folder / "metrics.jsonl";
  Path trace = folder / "trace.json";
  Path predictions = folder / "predictions.csv";
  Path checkpoints = folder / "checkpoints";
  Path tensorboard = folder / "tensorboard";
  Path unpacked = folder / "unpacked";
  Path lock = folder / "job.lock";
};

/// Rank 0's hold on output.dir while the job trains.
class OutputFolder {
 public:
  /// Makes and locks the folder. Refuses one that a live job has, or whose files of our names we
  /// did not write.
  explicit OutputFolder(const Config& config);
  /// Within a running job, for the rank that has become its first. The one before may live on, on a
  /// host that was lost: it then keeps the lock while it does, but no longer reaches the log.
  static OutputFolder take_over(const Config& config);

  /// Deletes what an earlier job wrote, but for its checkpoints, and nothing else.
  void clear() const;

  /// Opens the logs as they were after `done` steps, when metrics.jsonl had `metrics_bytes`.
  void open_logs(std::int64_t done, std::int64_t metrics_bytes);
  /// Takes back the lines after the first `metrics_bytes`.
  void cut_metrics(std::int64_t metrics_bytes);
  void log(const Record& record);
  std::int64_t metrics_bytes() const { return metrics_->size(); }

 private:
  OutputFolder(const Config& config, File lock);

  OutputPaths paths_;
  bool tensorboard_;
  File lock_;
  bool has_lock_ = true;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;
};

}  // namespace allstep::trainer
