#include "runtime/checkpoint/agreement.h"

#include <allstep/gather.h>

#include <exception>

namespace allstep::detail {

std::string first_problem(const Group& group, const std::string& mine, const Call& call) {
  if (!group.any(!mine.empty(), call)) return "";
  for (const Value& problem : gather_each(group, mine, call)) {
    if (!problem.as<std::string>().empty()) return problem.as<std::string>();
  }
  return "";
}

void on_all_ranks(const Group& group, const Call& call, const std::function<void()>& action) {
  std::exception_ptr failure;
  std::string mine;
  try {
    action();
  } catch (const std::exception& error) {
    failure = std::current_exception();
    mine = *error.what() != '\0' ? error.what() : "an error without a message";
  }
  std::string problem;
  try {
    problem = first_problem(group, mine, call);
  } catch (const Error&) {
    if (!failure) throw;  // Otherwise the group has failed already, and the first error says why.
  }
  if (failure) std::rethrow_exception(failure);
  if (!problem.empty()) throw Error(problem);
}

void on_rank_zero(const Group& group, const Call& call, const std::function<void()>& action) {
  on_all_ranks(group, call, [&] {
    if (group.rank() == 0) action();
  });
}

}  // namespace allstep::detail
