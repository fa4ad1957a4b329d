#include "runtime/objects/run_on_all.h"

#include <allstep/gather.h>

#include "runtime/comm/comm.h"

namespace allstep::detail {

std::optional<RankFailure> first_failure(const Group& group, const Value& mine, const Call& call) {
  const std::int64_t own = mine.is_none() ? group.size() : group.rank();
  const auto first =
      static_cast<int>(group.state().reduce<std::int64_t>({own}, ReduceOp::Min, call)[0]);
  if (first == group.size()) return std::nullopt;
  return RankFailure{group.state().global_rank(first), broadcast(group, mine, first, call)};
}

std::string first_problem(const Group& group, const std::string& mine, const Call& call) {
  const auto failure = first_failure(group, mine.empty() ? Value() : mine, call);
  return failure ? failure->problem.as<std::string>() : "";
}

std::optional<RankFailure> try_on_all(const Group& group, const Call& call,
                                      const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    const std::string message = *error.what() != '\0' ? error.what() : "an error without a message";
    try {
      first_failure(group, message, call);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error says why.
    }
    throw;
  }
  return first_failure(group, {}, call);
}

void run_on_all(const Group& group, const Call& call, const std::function<void()>& action) {
  if (const auto failure = try_on_all(group, call, action)) {
    throw Error(failure->problem.as<std::string>());
  }
}

void run_on_rank_zero(const Group& group, const Call& call, const std::function<void()>& action) {
  run_on_all(group, call, [&] {
    if (group.rank() == 0) action();
  });
}

}  // namespace allstep::detail
