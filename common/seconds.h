#pragma once

#include <chrono>

namespace allstep::detail {

using Seconds = std::chrono::duration<double>;

}  // namespace allstep::detail
