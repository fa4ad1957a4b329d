#pragma once

#include <optional>

#include "common/deadline.h"
#include "runtime/reducer/autograd.h"
#include "runtime/reducer/exchange.h"

namespace allstep::detail {

/// Warns once if a model that was compiled whole leaves much of its traffic for after backward.
class ExposureWatch {
 public:
  /// Before a step's last backward. It walks the graph, so it is not for every step.
  void look(const GroupState& group, const Exchange& exchange,
            const std::vector<SeededLoss>& losses);
  /// Once the buckets of any step have been joined.
  void judge(const GroupState& group, const Call& call);

 private:
  struct Suspicion {
    std::size_t bytes;
    double seconds_waited;
    Stopwatch since_backward_began;
  };

  std::optional<Suspicion> suspicion_;
  bool warned_ = false;
};

}  // namespace allstep::detail
