#pragma once

#include <map>
#include <string>

#include "common/text.h"

namespace allstep::detail {

/// A report on the stacks of some ranks, which shows identical threads once. It comes in pieces
/// that each fit into a message between launchers, and there are none if there is no stack.
Words merge_stacks(const std::string& heading, const std::map<int, std::string>& stacks_by_rank);

}  // namespace allstep::detail
