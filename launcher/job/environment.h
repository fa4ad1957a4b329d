#pragma once

#include <string>

#include "common/status_channel.h"
#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// What torchrun would give this worker and the ways to its launcher, on top of the job's
/// environment.
Environment worker_environment(const JobSpec& job, const Start& start, int local_rank,
                               const std::string& error_file, const StatusListener& status);

}  // namespace allstep::launcher
