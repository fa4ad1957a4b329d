#pragma once

#include <map>

#include "common/verification.h"
#include "runtime/verify/step_record.h"

namespace allstep::detail {

/// Measures how far a run's steps are from the reference's. The launcher judges the distances.
class Comparison {
 public:
  /// Adds to `seen`, with causes before their effects.
  void compare(const StepRecord& own, const StepRecord& reference, std::vector<Observation>& seen);

 private:
  void compare_weights(const StepRecord& own, const StepRecord& reference,
                       std::vector<Observation>& seen);

  /// Each parameter when it was first seen: this run's, and the reference's.
  std::map<std::string, std::pair<at::Tensor, at::Tensor>> first_weights_;
};

}  // namespace allstep::detail
