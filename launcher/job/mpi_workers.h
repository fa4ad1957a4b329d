#pragma once

#include <memory>

#include "launcher/job/job_spec.h"
#include "launcher/job/worker_set.h"
#include "launcher/logs/console.h"

namespace allstep::launcher {

/// Tells the launchers below mpirun where the one above it listens: "SECRET PORT HOST ADDRESS...",
/// where HOST is its host_identity() in hexadecimal.
inline constexpr const char* kMpiLauncherVariable = "ALLSTEP_MPI_LAUNCHER";

/// The workers of all hosts. mpirun starts a launcher for each, and carries their output, but is
/// not trusted to watch them: each connects to this launcher, from which it takes its orders.
std::unique_ptr<WorkerSet> make_mpi_workers(const JobSpec& job, const Start& start,
                                            Console& console, rlimit open_files);

}  // namespace allstep::launcher
