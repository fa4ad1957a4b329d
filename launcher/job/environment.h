#pragma once

#include <string>

#include "launcher/job/job.h"

namespace allstep::launcher {

/// What torchrun would give this worker, on top of the job's environment.
Environment worker_environment(const Job& job, const Start& start, int local_rank,
                               const std::string& error_file);

}  // namespace allstep::launcher
