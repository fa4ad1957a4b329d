#pragma once

#include <allstep/group.h>

#include <vector>

// What the collectives that are part of a model's graph have in common.
namespace allstep::detail {

/// Call it in each one's forward, in the caller's grad mode.
void note_graph_collective(const Group& group);

/// Call it in each one's backward, right before the collective, unless some rank is not in
/// backward.
void announce_graph_collective(const Group& group);

bool any_needs_gradient(const std::vector<at::Tensor>& tensors);

}  // namespace allstep::detail
