#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace allstep::detail {

/// Tells all ranks whose gradients are not finite, inside a sum that they make anyway.
///
/// Each part of the carrier starts with one slot for each rank. A rank with finite gradients leaves
/// them alone. Any other writes NaN into its own slot and zeros into the rest, which loses nothing,
/// since its step will not count. After the sum, NaN in slot r means rank r.
class FiniteFlags {
 public:
  /// With `scattered`, each rank gets only its part of the sum. A part has room for all slots.
  FiniteFlags(const at::Tensor& carrier, bool scattered, int rank, int ranks);

  /// Before the sum. `magnitudes` are the largest in each piece of this rank's gradients.
  void write(const std::vector<at::Tensor>& magnitudes) const;
  /// After the sum. For each rank, 1 in float32 if its gradients were not finite, else 0.
  at::Tensor read() const;

 private:
  at::Tensor slots_;
  at::Tensor received_;  ///< The row of `slots_` that gets the sum on this rank.
  at::Tensor alarm_;
};

}  // namespace allstep::detail
