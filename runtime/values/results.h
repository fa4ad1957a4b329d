#pragma once

#include <allstep/gather.h>

#include <vector>

namespace allstep::detail {

/// Collective. gather_each() for what was computed from samples: it also throws on all ranks if
/// their samplers, or other shared settings, differ.
std::vector<Value> gather_results(const Group& group, const Value& value, const Call& call);

}  // namespace allstep::detail
