#pragma once

#include <allstep/checkpoints.h>
#include <allstep/replica.h>

#include "trainer/loop/evaluation.h"

namespace allstep::trainer {

/// Runs training steps. Owns the replica and its optimizer, which are set up as the config says.
class TrainStep {
 public:
  /// Collective.
  explicit TrainStep(const TrainerJob& job);
  ~TrainStep();

  void track_in(Checkpoints& checkpoints);

  /// Collective. One step on all ranks' shares.
  void run(const Share& share, double learning_rate);

  /// The metrics of the steps since the meter was last reset.
  MetricMeter& meter() { return meter_; }
  /// A moving mean of the global losses, if reading them needs no wait for a device.
  std::optional<double> recent_loss() const { return recent_loss_; }
  /// Steps of this process that were left out for a gradient that was not finite, as of the last
  /// check_finite().
  std::int64_t skipped_steps() const { return skipped_steps_; }

  /// Collective. Throws if the job should stop on non-finite values, and `loss` or the gradient of
  /// a step is one. It waits for the device, which is why steps on one do not check.
  void check_finite(double loss);

 private:
  /// What each micro-batch gave, without its graph, by its place in the share.
  using Outcomes = std::map<detail::SampleRange, Outcome>;

  Outcomes forward_backward(const Share& share);
  bool known_to_be_skipped() const;
  void note_loss(double loss);
  bool skips_non_finite() const;
  [[noreturn]] void diverged(const std::string& what) const;

  const TrainerJob& job_;
  Replica replica_;
  std::unique_ptr<Optimizer> optimizer_;
  MetricMeter meter_;
  std::optional<double> recent_loss_;
  std::int64_t losses_seen_ = 0;
  std::int64_t skipped_steps_ = 0;
};

}  // namespace allstep::trainer
