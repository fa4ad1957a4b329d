#pragma once

#include <allstep/checkpoints.h>

// Tensors that the user's program has spread over the ranks, as FSDP2 does.
namespace allstep::detail {

/// Lists the keys whose parts make up no one tensor. Any state with shards has this field.
inline constexpr const char* kOwnShardsField = "own_shards";
/// Each rank's local tensors of those keys.
inline constexpr const char* kLocalTensorsField = "local_tensors";

/// Collective. The tensors of `taken`, so that each element is written by one of the ranks that
/// have it. If those disagree, or no rank has it, each rank keeps its own part of that tensor.
StateDict place_shards(const Group& group, const TrackedValue::Taken& taken, const Call& call);

}  // namespace allstep::detail
