#include "runtime/data/default_seed.h"

#include <ATen/CPUGeneratorImpl.h>
#include <allstep/gather.h>

#include <mutex>
#include <string_view>

#include "common/hash.h"

namespace allstep::detail {
namespace {

/// The Mersenne twister never reads these bits of its state's first word.
constexpr std::uint32_t kUnusedBits = 0x7fffffff;
/// Where that word lies in the tensor that the CPU's generator gives as its state.
constexpr std::size_t kFirstWordBegin = 24;
constexpr std::size_t kFirstWordEnd = 32;

/// Drawing a number would change the model that the program builds next. So this hashes the
/// generator's state, and counts the calls in its unused bits, which manual_seed() resets.
std::uint64_t next_seed_of_default_generator() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = cpu->engine();
  at::mt19937_data_pod data = engine.data();
  std::uint64_t seed = data.next_;
  for (const std::uint32_t word : data.state_) seed = mix(seed, word);
  data.state_[0] = (data.state_[0] & ~kUnusedBits) | ((data.state_[0] + 1) & kUnusedBits);
  engine.set_data(data);
  cpu->set_engine(engine);
  return seed >> 2;  // Adding an epoch then overflows no signed number.
}

}  // namespace

std::uint64_t default_seed(const Group& group, bool decides_order, const Call& call) {
  const std::uint64_t own = next_seed_of_default_generator();
  if (!decides_order) return own;
  return broadcast(group, own, 0, call.as("the seed of a sampler")).as<std::int64_t>();
}

bool same_generator_state(const at::Tensor& one, const at::Tensor& other) {
  if (!other.defined()) return false;
  const std::string_view first(static_cast<const char*>(one.const_data_ptr()), one.nbytes());
  const std::string_view second(static_cast<const char*>(other.const_data_ptr()), other.nbytes());
  if (first.size() < sizeof(at::mt19937_data_pod)) return first == second;  // A device's.
  return first.substr(0, kFirstWordBegin) == second.substr(0, kFirstWordBegin) &&
         first.substr(kFirstWordEnd) == second.substr(kFirstWordEnd);
}

}  // namespace allstep::detail
