#pragma once

#include <allstep/detail/stateful.h>

#include <string>
#include <utility>
#include <vector>

namespace allstep::detail {

using TrackedObjects = std::vector<std::pair<std::string, Stateful*>>;

/// The state of the objects that all ranks have alike, as this rank alone sees it. The tensors are
/// the objects' own. Not collective.
Value take_state(const Group& group, const TrackedObjects& objects, std::int64_t step);

/// Gives the objects what take_state() took, here or on a peer. Not collective, so the loss of a
/// rank cannot leave it half done.
void load_state(const Value& state, const TrackedObjects& objects, std::int64_t step);

}  // namespace allstep::detail
