#pragma once

#include <allstep/checkpoints.h>

#include <vector>

namespace allstep::detail {

/// What the optimizer's own save() writes, which must be the same on all ranks.
TrackedValue stock_optimizer_state(torch::optim::Optimizer& optimizer);

}  // namespace allstep::detail
