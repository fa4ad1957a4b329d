#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/bootstrap/environment.h"
#include "runtime/bootstrap/tcp_store.h"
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
                             std::shared_ptr<RemoteStore> store, ConnectMembers connect);

/// Membership::published() for a joiner that has no group yet. Nothing in any other process.
std::optional<std::string> published_for_joiner(const std::string& name);

}  // namespace allstep::detail
