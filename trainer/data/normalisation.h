#pragma once

#include "trainer/data/dataset.h"

// data.mean and data.std.
namespace allstep::trainer {

/// Collective. Measures on the training part what is "auto", and puts it into the signature. The
/// result is the same on any number of ranks.
void measure_inputs(const DataContext& context, Dataset& data);

/// Makes all parts yield normalised inputs, by the signature or else the config.
void normalise_inputs(const Config& config, Dataset& data);

}  // namespace allstep::trainer
