#pragma once

#include <allstep/group.h>

#include <memory>
#include <optional>

#include "common/waiting.h"
#include "runtime/comm/device_timer.h"
#include "runtime/comm/profiler.h"

namespace allstep::detail {

/// Adds up a rank's waits between each start() and stop(). On a device, a wait for other ranks
/// counts for as long as it leaves the device idle. Neither call waits.
class WaitMeter {
 public:
  explicit WaitMeter(Group group);
  WaitMeter(const WaitMeter&) = delete;
  WaitMeter& operator=(const WaitMeter&) = delete;
  ~WaitMeter() { stop(); }

  void start();
  void stop();

  /// Collective. All ranks' waits. `seconds` is this rank's time by the device's clock, if known.
  Waiting gather(std::optional<double> seconds, const Call& call);

 private:
  struct Counts {
    double passed = 0;
    double waited = 0;
    double loading = 0;
    double bytes = 0;
    double compressed_bytes = 0;
  };

  Counts now() const;
  Counts so_far() const;

  Group group_;
  std::shared_ptr<DeviceTimer> device_waits_;
  std::optional<Counts> at_start_;
  Counts totals_;  ///< Up to the latest stop().
};

}  // namespace allstep::detail
