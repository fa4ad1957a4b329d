#pragma once

#include <allstep/group.h>

#include <functional>

#include "common/exit_codes.h"
#include "trainer/config/comparison.h"
#include "trainer/report/text.h"

// A job's problem should be reported once, whether one rank meets it or all do.
namespace allstep::trainer {

/// An error that every rank throws at the same point, for rank 0 to print.
class SharedError : public Error {
 public:
  explicit SharedError(const std::string& message, int exit_code = detail::kUsageCode)
      : Error(message), exit_code_(exit_code) {}

  int exit_code() const { return exit_code_; }

 private:
  int exit_code_;
};

/// Collective. Runs `action`; if it throws on any rank, all throw the first such rank's error.
/// Collectives within `action` must come before anything that can fail on some ranks only, or after
/// a nested run_on_all().
void run_on_all(const Group& group, const std::function<void()>& action);

/// Collective. The same for an action that rank 0 alone runs.
void run_on_rank_zero(const Group& group, const std::function<void()>& action);

/// Collective. All ranks' texts, in rank order.
std::vector<std::string> gather_texts(const Group& group, const std::vector<std::string>& mine);

/// Collective. Throws a SharedError that names the keys on which the ranks differ, if any.
void require_same(const Group& group, const ComparedKeys& mine);

/// Without the stack trace that LibTorch adds.
std::string message_of(const std::exception& error);

}  // namespace allstep::trainer
