#pragma once

#include <cstdint>

#include "trainer/config/config.h"

namespace allstep::trainer {

/// What happens at which step. All of it follows from the config, so a resumed job needs only its
/// step count. `done` is the number of steps taken so far.
class Schedule {
 public:
  Schedule(const Config& config, std::int64_t steps_per_epoch);

  std::int64_t steps() const { return steps_; }
  std::int64_t epochs() const { return epoch_of(steps_); }
  std::int64_t steps_per_epoch() const { return steps_per_epoch_; }
  /// The epoch, counted from 1, that the latest step belongs to.
  std::int64_t epoch_of(std::int64_t done) const;

  /// The learning rate of the next step.
  double learning_rate(std::int64_t done) const;

  bool logs(std::int64_t done) const;
  bool evaluates(std::int64_t done) const;
  bool saves(std::int64_t done) const;

 private:
  const Config& config_;
  std::int64_t steps_per_epoch_;
  std::int64_t steps_;
};

}  // namespace allstep::trainer
