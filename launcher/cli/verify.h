#pragma once

#include <functional>

#include "launcher/cli/flags.h"
#include "launcher/job/job_spec.h"

namespace allstep::launcher {

/// The flags of `allstep verify`, whose first other word is a config or else a program.
Flags verify_flags(const Words& arguments);
bool verifies_config(const Flags& flags);

inline constexpr const char* kVerifyHelp =
    "\nverify runs on this machine alone, and has two more flags:\n"
    "      --steps N        How many steps to compare (default: 6)\n"
    "      --hide PATH,...  Files and folders that the program must not find, such as its own "
    "saves\n"
    "It exits with 0 if the ranks equal one process, 1 if not, and 2 if it cannot tell.\n";

/// Runs a job on one rank and on several, prints whether they agree, and returns the exit code.
int verify(const Flags& flags, const std::function<JobSpec()>& make_job);

}  // namespace allstep::launcher
