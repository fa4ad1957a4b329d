#include "tests/standin/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <array>
#include <cstring>
#include <mutex>
#include <random>

#include "tests/standin/device.h"

namespace allstep::standin {
namespace {

constexpr std::uint64_t kOffsetStep = 4;

class SeedAndOffset final : public c10::GeneratorImpl {
 public:
  SeedAndOffset()
      : GeneratorImpl(only_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  std::uint64_t current_seed() const override { return state_.seed; }
  std::uint64_t get_offset() const override { return state_.offset; }

  void set_offset(std::uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }

  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = at::empty({sizeof state_}, at::kByte);
    std::memcpy(state.data_ptr(), &state_, sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  struct State {
    std::uint64_t seed;
    std::uint64_t offset;
  };

  GeneratorImpl* clone_impl() const override {
    auto* copy = new SeedAndOffset;
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator make_generator() { return at::make_generator<SeedAndOffset>(); }

const at::Generator& default_generator() {
  static const auto* const generator = new at::Generator(make_generator());
  return *generator;
}

at::Generator draw_from(const std::optional<at::Generator>& generator) {
  at::Generator source = generator && generator->defined() ? *generator : default_generator();
  TORCH_CHECK(source.device().type() == kType,
              "Expected a 'standin' device type for generator but "
              "found '",
              source.device().type(), "'");
  const std::lock_guard lock(source.mutex());
  const std::uint64_t seed = source.current_seed();
  const std::uint64_t offset = source.get_offset();
  source.set_offset(offset + kOffsetStep);
  // A CPU generator uses only 32 bits of its seed, so all bits have to be mixed into those.
  std::array<std::uint32_t, 1> mixed{};
  std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(mixed.begin(), mixed.end());
  return at::detail::createCPUGenerator(mixed[0]);
}

}  // namespace allstep::standin
