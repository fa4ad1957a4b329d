#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/seconds.h"
#include "runtime/comm/connection.h"

// Connections for the groups that another framework forms, by its own rules.
namespace allstep::detail {

/// As connect(), but CPUs on several hosts use TCP where they were not started for MPI.
Connection connect_by_any_means(const GroupOptions& options,
                                const VariableLookup& launcher_variables);

/// Collective among the processes with `ids` alone, which give the same new `name`. Without a
/// `timeout` the part has the job's.
Connection connect_part(const Connection& whole, const std::string& name,
                        const std::vector<int>& ids, std::optional<Seconds> timeout);

}  // namespace allstep::detail
