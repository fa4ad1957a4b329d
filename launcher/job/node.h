#pragma once

#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// Runs this node's part of a job to its end, and returns the launcher's exit code.
int run_job(const JobSpec& job);

}  // namespace allstep::launcher
