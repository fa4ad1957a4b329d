#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

namespace allstep::detail {

/// What LibTorch draws from when it is given no generator: the CPU's, and then the device's.
std::vector<at::Generator> default_generators(at::Device device);

std::vector<at::Tensor> default_generator_states(at::Device device);
void set_default_generator_states(at::Device device, const std::vector<at::Tensor>& states);

/// The seed of the CPU's default generator, as torch.initial_seed() gives it.
std::uint64_t initial_seed();

at::Generator make_cpu_generator(std::uint64_t seed);

}  // namespace allstep::detail
