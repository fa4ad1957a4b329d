#pragma once

#include <allstep/group.h>
#include <allstep/sampler.h>

#include <cstdint>
#include <functional>
#include <vector>

// What the examples have in common.
namespace example {

using Indices = allstep::DistributedSampler::Indices;

/// Reads `--steps N`, joins the job, and prints the held-out loss that `train` returns.
///
/// The seed is fixed and the default type is float64, so that any number of ranks prints the same.
int run(int argc, char** argv, std::int64_t default_steps,
        const std::function<double(const allstep::Group&, std::int64_t steps)>& train);

/// This rank's share of the first `steps` batches, over as many epochs as that takes.
std::vector<Indices> shares(const allstep::DistributedSampler& sampler, std::int64_t steps);

/// This rank's share of `count` held-out samples, which follow the `training` ones.
Indices held_out(const allstep::Group& group, std::int64_t training, std::int64_t count);

/// Those rows of `data`, on the group's device.
at::Tensor rows(const allstep::Group& group, const at::Tensor& data, const Indices& indices);

}  // namespace example
