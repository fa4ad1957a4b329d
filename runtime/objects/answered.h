#pragma once

#include <allstep/value.h>

#include "runtime/comm/answers.h"
#include "runtime/objects/message.h"

namespace allstep::detail {

/// The job's answer to a collective on values, given this group's.
inline Value settled(const Answers::Question& question, Value own) {
  if (!question.is_recorded()) return own;
  const std::optional<std::string> jobs = question.settle(to_bytes(own));
  return jobs ? from_bytes(*jobs) : own;
}

/// The same for a value of each rank.
inline std::vector<Value> settled_for_ranks(const Answers::Question& question,
                                            std::vector<Value> own) {
  if (!question.is_recorded()) return own;
  return settled(question, List(own.begin(), own.end())).as<List>();
}

}  // namespace allstep::detail
