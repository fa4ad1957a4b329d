#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <vector>

namespace allstep::detail {

/// What LibTorch draws from when it is given no generator: the CPU's, and the device's if it has
/// one.
std::vector<at::Generator> default_generators(at::Device device);

at::Generator make_cpu_generator(std::uint64_t seed);
void reseed(at::Generator generator, std::uint64_t seed);

}  // namespace allstep::detail
