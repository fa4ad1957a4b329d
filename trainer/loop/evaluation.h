#pragma once

#include <allstep/metrics.h>
#include <c10/core/GradMode.h>

#include "trainer/loop/batch_loader.h"
#include "trainer/report/record.h"

namespace allstep::trainer {

/// Adds up a task's losses and metrics over batches and ranks.
class MetricMeter {
 public:
  explicit MetricMeter(const Group& group) : metrics_(group) {}

  void count(const Share& share);
  /// The step's `global_loss`, if it is known, takes the place of losses that have no weights.
  void add(const Batch& batch, const Outcome& outcome, const at::Tensor& global_loss = {});
  /// Collective. A record with the samples and figures since the last reset, "loss" first.
  Record total() const;
  void reset() { metrics_.reset(); }

  Metrics& state() { return metrics_; }

 private:
  Metrics metrics_;
};

at::Tensor sum_of(const Outcome& outcome);

/// Task::compute() under train.precision, with its result checked.
Outcome forward(const TrainerJob& job, const Batch& batch);

/// While it lives, the model is in eval mode and builds no graph. Afterwards the random generators
/// are as before, so that how often a job is evaluated has no effect on its training.
class Inference {
 public:
  explicit Inference(const TrainerJob& job);
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference();

 private:
  const TrainerJob& job_;
  c10::NoGradGuard no_grad_;
  std::vector<std::pair<at::Generator, at::Tensor>> random_states_;
};

/// Collective. Counts each sample of the split once. Ends early if `enough`, which is asked after
/// each batch and must give all ranks the same answer, says so.
Record evaluate(
    const TrainerJob& job, Split split, const std::function<bool()>& enough = [] { return false; });

}  // namespace allstep::trainer
