#include "runtime/replica/rng_streams.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <allstep/gather.h>

#include <mutex>

#include "common/hash.h"
#include "runtime/base/generators.h"
#include "runtime/comm/comm.h"
#include "runtime/verify/verifier.h"

namespace allstep::detail {
namespace {

void reseed(at::Generator generator, std::uint64_t seed) {
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

/// Starts the CPU's generator as the seed `stream` would, but has it report `shown`.
void start_on_cpu(std::uint64_t stream, std::uint64_t shown) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(stream);
  auto* own = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = own->engine();
  at::mt19937_data_pod state = engine.data();
  state.seed_ = shown;
  engine.set_data(state);
  own->set_engine(engine);
}

/// A device's generator counts from its seed, so a far offset is another stream.
void jump_on_device(at::Generator generator, std::uint64_t stream) {
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(generator.current_seed());  // Makes cuDNN's dropout start anew too.
  generator.set_offset((stream >> 4) * 4);
}

void tell_verifier(std::optional<std::uint64_t> seed_of_own_stream) {
  if (Verifier* verifier = Verifier::active()) verifier->draws().notice_stream(seed_of_own_stream);
}

}  // namespace

RngStreams::RngStreams(const Group& group, const ReplicaOptions& options,
                       std::vector<std::pair<std::string, std::int64_t>> model, const Call& call)
    : group_(group),
      switch_(StreamSwitch::of(group.state())),
      reseeds_(options.reseed),
      has_own_seed_(options.seed.has_value()),
      model_(std::move(model)),
      shared_generator_(make_cpu_generator(0)),
      users_seed_(initial_seed()) {
  const Value first = broadcast(group, options.seed.value_or(users_seed_), 0, call.as("seed"));
  seed_ = for_model(first.as<std::int64_t>());
  begin_step(0);
  if (reseeds_) switch_.attach(*this);
}

std::uint64_t RngStreams::for_model(std::uint64_t seed) const {
  for (const auto& [name, count] : model_) seed = mix(stable_hash(name, seed), count);
  return seed;
}

void RngStreams::notice_manual_seed() {
  // Some checkpoints restore a generator whose seed is the stream's.
  if (const std::uint64_t now = initial_seed(); now != users_seed_ && now != stream_) {
    users_seed_ = now;
    users_seed_for_model_ = for_model(now);
    seeded_at_ = step_;
  }
}

void RngStreams::begin_step(std::int64_t step) {
  if (const auto seed = std::exchange(outer_seed_, std::nullopt)) {
    // A seed that was set within a fixed micro-batch ends with it.
    reseed(default_generators(group_.device()).back(), *seed);
    start_on_cpu(stream_, users_seed_);
  }
  step_ = step;
  next_shared_ = mix(seed_, step);
  reseed(shared_generator_, next_shared_);
  if (sharing_ == 0) return;
  sharing_ = 1;  // An update has thrown.
  stop_sharing();
}

void RngStreams::begin_micro_batch(int number) {
  begin_step(step_);
  if (reseeds_ && switch_.begin_micro_batch()) start_own(number);
}

std::optional<std::uint64_t> RngStreams::begin_fixed_micro_batch(std::int64_t key) {
  tell_verifier(std::nullopt);
  begin_step(step_);
  if (!reseeds_) return std::nullopt;
  switch_.leave_common();
  stream_ = mix(mix(seed_of_step(), UINT64_MAX - 2), key);
  const at::Generator last = default_generators(group_.device()).back();
  outer_seed_ = last.current_seed();
  reseed(last, stream_);  // A device's own seed may differ between the ranks.
  start_on_cpu(stream_, users_seed_);
  tell_verifier(std::nullopt);
  return stream_;
}

std::optional<std::uint64_t> RngStreams::later_seed() {
  begin_step(step_);
  notice_manual_seed();
  return reseeds_ && seeded_at_ ? std::optional(users_seed_) : std::nullopt;
}

void RngStreams::end_step(std::int64_t steps, bool any_rank_has_drawn) {
  begin_step(steps);
  if (reseeds_ && switch_.end_step(*this, any_rank_has_drawn)) start_own(0);
}

void RngStreams::start_common() {
  notice_manual_seed();
  stream_ = mix(mix(seed_, step_), UINT64_MAX - 1);
  start_on_cpu(stream_, users_seed_);
  if (!group_.device().is_cpu())
    jump_on_device(default_generators(group_.device()).back(), stream_);
}

std::uint64_t RngStreams::seed_of_step() {
  notice_manual_seed();
  return seeded_at_ ? mix(users_seed_for_model_, step_ - *seeded_at_) : mix(seed_, step_);
}

void RngStreams::start_own(int phase) {
  // Between steps on fixed micro-batches a rank has no samples of its own to draw for.
  const bool is_common = phase == 0 && switch_.is_in_fixed_pass();
  const int rank = is_common ? -1 : group_.state().global_rank(group_.rank());
  stream_ = mix(mix(seed_of_step(), rank), phase);
  tell_verifier(is_common ? std::nullopt : std::optional(users_seed_));
  start_on_cpu(stream_, users_seed_);
  if (group_.device().is_cpu()) return;
  const at::Generator generator = default_generators(group_.device()).back();
  has_own_seed_ && !seeded_at_ ? reseed(generator, stream_) : jump_on_device(generator, stream_);
}

void RngStreams::share() {
  if (!reseeds_ || group_.state().stream_sync().capturing() || sharing_++ > 0) return;
  next_shared_ = mix(next_shared_, UINT64_MAX);
  own_states_ = default_generator_states(group_.device());
  for (at::Generator& generator : default_generators(group_.device())) {
    generator.device().is_cpu() ? start_on_cpu(next_shared_, initial_seed())
                                : reseed(generator, next_shared_);
  }
}

void RngStreams::stop_sharing() {
  if (sharing_ == 0) return;
  if (--sharing_ > 0) return;
  set_default_generator_states(group_.device(), own_states_);
}

void RngStreams::add_to(StateDict& state, Scope scope) const {
  const Value mine = seeded_at_ ? Tuple{users_seed_, *seeded_at_} : Value();
  const std::vector<Value> all = scope == Scope::Checkpoint
                                     ? gather_each(group_, mine, "random streams")
                                     : std::vector<Value>(1, mine);
  if (scope == Scope::Copy)
    state.fields.push_back({"shared_generator", shared_generator_.get_state()});
  state.fields.push_back({"seed", seed_});
  state.fields.push_back({"streams", static_cast<int>(switch_.mode())});
  state.fields.push_back({"later_seeds", List(all.begin(), all.end())});
}

std::function<void()> RngStreams::keep() {
  return [this, step = step_, mode = switch_.mode(), seed = users_seed_, seeded_at = seeded_at_,
          stream = stream_, shared = shared_generator_.get_state()] {
    users_seed_ = seed;
    users_seed_for_model_ = for_model(seed);
    seeded_at_ = seeded_at;
    stream_ = stream;
    shared_generator_.set_state(shared);
    sharing_ = 0;
    step_ = step;
    if (reseeds_) switch_.restore(mode);
  };
}

void RngStreams::load(const StateSource& source, Scope scope, std::int64_t step) {
  load_seeds(source);
  begin_step(step);
  using Mode = StreamSwitch::Mode;
  const auto mode = source.has("streams")
                        ? static_cast<Mode>(source.get("streams").as<std::int64_t>())
                        : Mode::Own;
  if (reseeds_) {
    if (mode != Mode::Common) start_own(0);
    switch_.restore(mode);
  }
  if (scope == Scope::Copy)
    shared_generator_.set_state(source.get("shared_generator").as<at::Tensor>());
}

void RngStreams::load_seeds(const StateSource& source) {
  seed_ = source.get("seed").as<std::int64_t>();
  users_seed_ = initial_seed();
  seeded_at_.reset();
  if (!source.has("later_seeds")) return;
  const List all = source.get("later_seeds").as<List>();
  const Value& mine = all.at(group_.rank() % all.size());
  if (mine.is_none()) return;
  users_seed_ = mine[0].as<std::int64_t>();
  users_seed_for_model_ = for_model(users_seed_);
  seeded_at_ = mine[1].as<std::int64_t>();
  if (reseeds_) start_on_cpu(users_seed_, users_seed_);
}

}  // namespace allstep::detail
