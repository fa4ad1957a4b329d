#pragma once

#include <functional>
#include <string>

#include "common/seconds.h"

namespace allstep::detail::nccl {

/// Runs `action`, which may block in CUDA for ever, on a thread of its own. If it has not returned
/// within `limit`, prints what `describe` makes of the time waited, and ends the process: only that
/// frees a GPU which ignores an abort, and the launcher then ends or regroups the job.
void finish_or_exit(const std::function<void()>& action, Seconds limit,
                    const std::function<std::string(Seconds waited)>& describe);

}  // namespace allstep::detail::nccl
