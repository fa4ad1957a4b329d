#pragma once

#include <string_view>

#include "common/address.h"
#include "launcher/cli/flags.h"
#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// How many workers a command starts without -n.
struct DefaultWorkers {
  bool one_per_gpu = true;
  int otherwise = 1;
};

/// The job that the flags ask for, without its command. Throws a UsageError for a bad value, and
/// for a flag that cannot apply.
JobSpec job_from_flags(const Flags& flags, DefaultWorkers default_workers);

/// Divides this machine's cores and GPUs among the job's workers.
void share_machine(const Flags& flags, JobSpec& job);

/// `what` names the flag or variable in errors.
int parse_integer(std::string_view text, std::string_view what, int least, int most);
Duration parse_seconds(std::string_view text, std::string_view what);

/// Parses "host", "host:port", "[v6]", "[v6]:port" or a bare "v6". `flag` is for errors.
net::Endpoint parse_endpoint(std::string_view text, std::string_view flag);

}  // namespace allstep::launcher
