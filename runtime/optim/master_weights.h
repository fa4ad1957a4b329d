#pragma once

#include <map>
#include <vector>

#include "runtime/optim/flat_state.h"

namespace allstep::detail {

/// One update of half-precision parameters through their float32 copies in `masters`.
///
/// A copy counts only where it still rounds to its parameter. So it starts as the parameter, and
/// follows whatever the user writes there, seen or not.
class MasterUpdate {
 public:
  /// `updated` is in ascending order.
  MasterUpdate(FlatState& masters, const Exchange& exchange, const std::vector<int>& updated);

  /// Points a half-precision parameter's run at its float32 weights and gradient.
  void widen(int parameter, Run& run) const;
  /// Rounds the new weights into their parameters.
  void finish() const;

 private:
  FlatState& masters_;
  std::map<int, at::Tensor> gradients_;
  std::vector<at::Tensor> narrow_;
  std::vector<at::Tensor> wide_;
};

}  // namespace allstep::detail
