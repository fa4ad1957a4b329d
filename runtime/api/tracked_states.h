#pragma once

#include <allstep/checkpoints.h>
#include <allstep/group.h>

#include <memory>
#include <string>

// The state that is no object of allstep's.
namespace allstep::detail {

/// A field that says how the ranks' weights or optimizers differ, if they should not.
inline constexpr const char* kTrainedApartField = "trained_apart";

std::unique_ptr<Stateful> value_state(Group group, std::string name, TrackedValue tracked);

std::unique_ptr<Stateful> per_sample_state(Group group, at::Tensor& state, std::int64_t dim);

/// Each rank's default generators. They are restored only on as many ranks and the same device
/// type.
std::unique_ptr<Stateful> random_state(Group group);

}  // namespace allstep::detail
