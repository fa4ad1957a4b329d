#pragma once

namespace allstep::detail {

/// Sets the probability to 0 in all of LibTorch's operators with dropout, until the process ends.
void switch_dropout_off();

}  // namespace allstep::detail
