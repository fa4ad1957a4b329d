#pragma once

#include <allstep/detail/update_rule.h>

#include <vector>

#include "runtime/kernels/simd.h"

// What follows from an optimizer's options.
namespace allstep::detail {

/// Throws if an option is out of range.
void check_rule(const UpdateRule& rule);

/// The names of the tensors that the rule keeps per parameter, as torch.optim has them.
std::vector<const char*> moment_names(const UpdateRule& rule);

/// Whether an update leaves the weights alone where the gradient is zero, and keeps no state.
bool takes_sparse_gradients(const UpdateRule& rule);

/// `step` counts from 1. With `new_moments`, SGD's momentum starts as the whole gradient.
UpdateCoefficients update_at(const UpdateRule& rule, std::int64_t step, bool new_moments,
                             double gradient_scale);

}  // namespace allstep::detail
