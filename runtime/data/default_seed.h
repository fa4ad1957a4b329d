#pragma once

#include <allstep/group.h>

#include <cstdint>

namespace allstep::detail {

/// The seed of a sampler or loader that was given none. It follows torch::manual_seed(), and
/// differs from call to call. If it `decides_order` the call is collective, and all get rank 0's.
std::uint64_t default_seed(const Group& group, bool decides_order, const Call& call);

/// Whether two states of a generator are equal, but for the calls of default_seed() between them.
bool same_generator_state(const at::Tensor& one, const at::Tensor& other);

}  // namespace allstep::detail
