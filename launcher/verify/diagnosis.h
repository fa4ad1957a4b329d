#pragma once

#include <string>

#include "launcher/verify/tolerance.h"

namespace allstep::launcher {

/// Says where in a step the difference begins, what it leads to, the likely cause and the remedy.
/// The step must have a decisive observation.
std::string diagnose(const ObservedStep& step, bool is_first_step);

/// Such as "the gradient of fc.weight differs by 12%".
std::string describe(const Observation& observation);

}  // namespace allstep::launcher
