#pragma once

#include <allstep/value.h>

#include "trainer/config/identity.h"

namespace allstep::trainer {

inline constexpr const char* kProgressName = "job";

/// The trainer's own part of a checkpoint. It is the same on all ranks.
struct Progress {
  Identity identity;
  std::string config;  ///< The resolved config, as TOML.
  std::int64_t step = 0;
  std::int64_t evaluated_step = 0;
  std::int64_t best_step = 0;
  double best_score = 0;
  std::int64_t evaluations_since_best = 0;
  /// The step at which the job last ended and wrote its model.
  std::int64_t concluded_step = 0;
  std::int64_t metrics_bytes = 0;
  bool log_due = false;  ///< Whether this step's line of metrics.jsonl is yet to be written.
  Value shares;          ///< What distributed.balance has measured, if it is on.
  double loss_sum = 0;
  std::int64_t loss_samples = 0;

  void add_loss(double mean, std::int64_t samples);
  /// The mean of the losses that were added since the last call.
  double take_loss();

  /// Takes note of an evaluation at this step. Lower is better, and NaN never the best.
  void add_score(double score);

  Value to_value() const;
  static Progress from_value(const Value& value);
};

}  // namespace allstep::trainer
