#pragma once

// Makes all ranks fail where one does. Everything here is collective.

#include <allstep/group.h>
#include <allstep/value.h>

#include <functional>
#include <optional>
#include <string>

namespace allstep::detail {

struct RankFailure {
  int global_rank;
  Value problem;
};

/// The problem of the lowest rank that has one. A rank without a problem gives no value.
std::optional<RankFailure> first_failure(const Group& group, const Value& mine, const Call& call);

/// first_failure() for messages, of which "" means none.
std::string first_problem(const Group& group, const std::string& mine, const Call& call);

/// Runs `action`. A rank on which it throws throws that again, once the others have heard of it.
/// They get the message of the lowest such rank.
std::optional<RankFailure> try_on_all(const Group& group, const Call& call,
                                      const std::function<void()>& action);

/// Throws on all ranks if `action` does on any: its own exception where it has one.
void run_on_all(const Group& group, const Call& call, const std::function<void()>& action);

/// run_on_all() for an action that rank 0 alone runs.
void run_on_rank_zero(const Group& group, const Call& call, const std::function<void()>& action);

}  // namespace allstep::detail
