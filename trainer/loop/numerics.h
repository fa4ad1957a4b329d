#pragma once

#include "trainer/config/config.h"

namespace allstep::trainer {

/// Sets LibTorch's process-wide switches from train.tf32, train.cudnn_benchmark and
/// train.deterministic. Call it before the GPU is first used, and before there are other threads.
void set_numerics(const Config& config);

}  // namespace allstep::trainer
