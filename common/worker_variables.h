#pragma once

#include <optional>
#include <string>

#include "common/address.h"
#include "common/host.h"

// What `allstep run` and `allstep train` give a worker beyond torchrun's variables.
//
// A worker may start torchrun, mpirun or srun, whose workers inherit these variables but are ranks
// of another job. So the launcher adds a stamp of the place that it gave its worker, and the
// variables hold only for processes whose place is still that one.
namespace allstep::detail {

/// "HOST:PORT" or "@name" of the store that the launcher serves.
inline constexpr const char* kStoreVariable = "ALLSTEP_STORE";
/// What the ranks prove at allstep's ports. It is new for each generation of workers.
inline constexpr const char* kJobSecretVariable = "ALLSTEP_JOB_SECRET";
/// "RANK@name" of the launcher's socket for status reports.
inline constexpr const char* kStatusVariable = "ALLSTEP_STATUS";
/// With --min-ranks: "founder@name" or "joiner@name" of the launcher's socket for member views.
inline constexpr const char* kMemberVariable = "ALLSTEP_MEMBER";
inline constexpr const char* kStampVariable = "ALLSTEP_STAMP";
/// The same over all restarts of one `allstep` command, and different for every other command.
/// Launchers that were started apart take their coordinator's.
inline constexpr const char* kLaunchVariable = "ALLSTEP_LAUNCH_ID";

/// The value of kStampVariable for a worker with these variables.
std::string worker_stamp(const VariableLookup& variables);

/// False for a rank of a job that a worker has started. Without a stamp it is true.
bool has_own_stamp(const VariableLookup& variables);

/// Where this job's launcher serves its store, which starts empty for each generation of workers
/// and outlives them all. Nothing if it serves none, or if the program has chosen a MASTER_PORT of
/// its own, as one that starts ranks by hand does. Throws an Error if the variable is malformed.
std::optional<net::Endpoint> launcher_store(const VariableLookup& variables = environment_variable);

}  // namespace allstep::detail
