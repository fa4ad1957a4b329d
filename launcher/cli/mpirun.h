#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/flags.h"
#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// Parses "a,b:4,[::1]:2".
std::vector<Host> parse_hosts(std::string_view list);

/// Parses lines such as "a", "b slots=4" or "b:4". A host that is listed n times gets n workers.
std::vector<Host> parse_hostfile(std::string_view text, const std::string& path);

/// Turns a job into one that starts through mpirun. For each rank, on --hosts, --hostfile or else
/// this machine, mpirun starts `allstep mpi-rank`, a launcher of one worker. So the workers get
/// both MPI's and torchrun's environment, and are looked after as in any job.
JobSpec through_mpirun(const Flags& flags, const JobSpec& job);

/// The job of `allstep mpi-rank`.
JobSpec job_below_mpirun(const Words& words);

}  // namespace allstep::launcher
