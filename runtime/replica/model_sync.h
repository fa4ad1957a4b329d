#pragma once

#include <allstep/replica.h>

#include "runtime/reducer/parameters.h"

// Making a model the same on all ranks.
namespace allstep::detail {

/// Collective. Throws on all ranks, naming the first tensor that differs, unless their models have
/// the same names, types, shapes and ties.
void check_same_model(const Group& group, const Model& model, const Call& call);

/// Each tensor once, under its first name, with its elements moved together if they had gaps.
NamedTensors distinct_parameters(const NamedTensors& parameters);

/// The indices of the parameters that the model calls sparse under all of their names. One that is
/// tied to another kind of layer gets dense gradients.
std::vector<int> expected_sparse(const Model& model, const Parameters& parameters);

/// Collective. Autograd does not see the change, so a graph that has saved one stays usable.
void broadcast_tensors(const Group& group, const NamedTensors& tensors, int root, const Call& call);

}  // namespace allstep::detail
