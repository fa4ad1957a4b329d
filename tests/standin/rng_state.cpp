// The default generator, for support/standin.py: torch 2.11 gives Python no way to reach it.

#include "tests/standin/generator.h"

extern "C" {

void allstep_standin_get_rng_state(std::uint64_t* seed, std::uint64_t* offset) {
  const at::Generator& generator = allstep::standin::default_generator();
  *seed = generator.current_seed();
  *offset = generator.get_offset();
}

void allstep_standin_set_rng_state(std::uint64_t seed, std::uint64_t offset) {
  at::Generator generator = allstep::standin::default_generator();
  generator.set_current_seed(seed);
  generator.set_offset(offset);
}
}
