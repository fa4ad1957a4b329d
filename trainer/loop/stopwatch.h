#pragma once

#include <allstep/group.h>

#include <chrono>
#include <optional>
#include <string>

#include "runtime/api/internal.h"

namespace allstep::trainer {

/// Times the training steps of this process, without what happens between them. On a device it
/// goes by the device's clock, and neither start() nor stop() waits.
class Stopwatch {
 public:
  explicit Stopwatch(Group group);

  void start();
  /// `samples` is what all ranks did since start(), and `loading` how long this one waited for its
  /// own.
  void stop(std::int64_t samples, double loading);

  /// The speed over the steps that are known to have ended; 0 if there are none yet.
  double samples_per_second() const;
  /// The speed over the steps since the last call. It waits for them to end.
  double lap_samples_per_second();
  /// The time for this many more steps, at the pace so far with evaluations and checkpoints.
  double seconds_for(std::int64_t steps) const;

  /// Collective. The speed, the time exposed to communication, and what would shorten that.
  std::string summary();

 private:
  using Clock = std::chrono::steady_clock;
  using Totals = detail::DeviceTimer::Totals;

  Totals all_steps();

  Group group_;
  int generation_;  ///< Of the group's connection when the stopwatch was made.
  std::int64_t steps_ = 0;
  Clock::time_point first_start_;
  Totals at_lap_;
  detail::WaitMeter waits_;

  // On CPUs.
  Clock::time_point started_;
  Totals on_host_;

  // On a device.
  std::optional<detail::DeviceTimer> step_timer_;
  std::optional<c10::Event> step_begun_;
};

}  // namespace allstep::trainer
