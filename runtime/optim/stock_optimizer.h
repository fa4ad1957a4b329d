#pragma once

#include <allstep/checkpoints.h>

#include <vector>

namespace allstep::detail {

/// What the optimizer's own save() writes, which must be the same on all ranks.
TrackedValue stock_optimizer_state(torch::optim::Optimizer& optimizer);

/// Of each group.
std::vector<double> learning_rates(const torch::optim::Optimizer& optimizer);
void set_learning_rates(torch::optim::Optimizer& optimizer, const std::vector<double>& rates);

}  // namespace allstep::detail
