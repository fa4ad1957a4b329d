#pragma once

#include <allstep/detail/stateful.h>

// A model's tensors in a checkpoint.
namespace allstep::detail {

void save_model(const NamedTensors& parameters, const NamedTensors& buffers, StateWriter& writer);

/// Changes nothing if it throws.
void load_model(const NamedTensors& parameters, const NamedTensors& buffers,
                const StateReader& reader);

}  // namespace allstep::detail
