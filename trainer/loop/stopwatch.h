#pragma once

#include <allstep/group.h>

#include <chrono>
#include <string>

namespace allstep::trainer {

/// Times the training steps of this process, without what happens between them.
class Stopwatch {
 public:
  explicit Stopwatch(Group group) : group_(std::move(group)) {}

  void start();
  /// `samples` is what all ranks did since start().
  void stop(std::int64_t samples);

  double samples_per_second() const { return static_cast<double>(total_.samples) / total_.seconds; }
  /// The same since the last call.
  double lap_samples_per_second();
  /// For this many more steps, at the pace so far with evaluations and checkpoints.
  double seconds_for(std::int64_t steps) const;

  /// Collective. The speed, the time exposed to communication, and the slowest rank.
  std::string summary() const;

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  struct Totals {
    std::int64_t steps = 0;
    std::int64_t samples = 0;
    double seconds = 0;
    double waited = 0;
  };

  Group group_;
  Clock::time_point first_start_;
  Clock::time_point started_;
  Seconds waited_before_{};
  Totals total_;
  Totals at_lap_;
};

}  // namespace allstep::trainer
