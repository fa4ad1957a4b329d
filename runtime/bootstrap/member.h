#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/bootstrap/environment.h"
#include "runtime/comm/connection.h"

namespace allstep::detail {

/// Collective among the processes with `ids`, whose keys in the store start with `prefix`. All its
/// waits, and those of the result and its sub-groups, end when `abort_signal` is raised.
using ConnectMembers =
    std::function<Connection(const std::string& prefix, const std::vector<int>& ids,
                             std::shared_ptr<const AbortSignal> abort_signal)>;

/// The first connection of a worker under --min-ranks: to the others that were started with it, or
/// for a joiner to itself alone.
Connection connect_as_member(const Environment& environment, Seconds timeout,
                             ConnectMembers connect);

}  // namespace allstep::detail
