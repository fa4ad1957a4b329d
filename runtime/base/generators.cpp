#include "runtime/base/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

namespace allstep::detail {

std::vector<at::Generator> default_generators(at::Device device) {
  std::vector<at::Generator> generators{at::detail::getDefaultCPUGenerator()};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

std::vector<at::Tensor> default_generator_states(at::Device device) {
  std::vector<at::Tensor> states;
  for (at::Generator& generator : default_generators(device)) {
    const std::lock_guard lock(generator.mutex());
    states.push_back(generator.get_state());
  }
  return states;
}

void set_default_generator_states(at::Device device, const std::vector<at::Tensor>& states) {
  for (auto state = states.begin(); at::Generator& generator : default_generators(device)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(*state++);
  }
}

std::uint64_t initial_seed() { return at::detail::getDefaultCPUGenerator().current_seed(); }

at::Generator make_cpu_generator(std::uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

}  // namespace allstep::detail
