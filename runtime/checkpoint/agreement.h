#pragma once

#include <allstep/group.h>

#include <functional>
#include <string>

// So that all ranks fail where one does. All of these are collective.
namespace allstep::detail {

/// The lowest rank's problem, or "" if none has one.
std::string first_problem(const Group& group, const std::string& mine, const Call& call);

/// Throws on all ranks if `action` does on any: its own exception where it has one.
void on_all_ranks(const Group& group, const Call& call, const std::function<void()>& action);

/// The same for an action that rank 0 alone runs.
void on_rank_zero(const Group& group, const Call& call, const std::function<void()>& action);

}  // namespace allstep::detail
