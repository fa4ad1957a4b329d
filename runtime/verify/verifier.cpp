#include "runtime/verify/verifier.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/rand.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "common/hash.h"
#include "common/host.h"
#include "common/text.h"
#include "runtime/base/generators.h"
#include "runtime/verify/dropout.h"
#include "runtime/verify/split.h"

namespace allstep::detail {
namespace {

using Seen = Observation::Kind;

/// A loss scale that starts at 2^16 has come down to 1 after so many.
constexpr int kMostOverflows = 16;
/// A loop that adds up the gradients of several steps runs on to its first update, but no further
/// than this.
constexpr int kMostStepsForOneUpdate = 33;

bool has_updated(const StepRecord& first, const StepRecord& now) {
  return std::ranges::any_of(first.weights, [&](const auto& before) {
    const at::Tensor weight = find_tensor(now.weights, before.first);
    return weight.defined() && !weight.equal(before.second);
  });
}

/// Moves one element in 64 by an ulp of the type that the steps compute in. In float32 and float64
/// it moves them further, so that a ReLU flips more often than it does between the other runs.
void add_rounding_error(const at::Tensor& tensor, double epsilon) {
  if (!tensor.defined() || !tensor.is_floating_point()) return;
  constexpr double kPart = 1.0 / 128;
  const double error = epsilon < 1e-6 ? 256 * epsilon : epsilon;
  const at::Tensor drawn = at::rand(tensor.sizes(), make_cpu_generator(0), at::kDouble);
  const at::Tensor sign = drawn.lt(kPart).to(at::kDouble) - drawn.gt(1 - kPart).to(at::kDouble);
  tensor.variable_data().copy_(tensor.detach().cpu() * (sign * error + 1));
}

[[noreturn]] void end_process() {
  std::fflush(nullptr);
  std::_Exit(EXIT_SUCCESS);  // No destructor or `finally` gets to save or to wait for anything.
}

}  // namespace

Verifier* Verifier::active() {
  // Never destroyed, since a replica may be static too.
  static Verifier* const verifier = []() -> Verifier* {
    std::optional<Trial> trial = Trial::from_environment();
    return trial ? new Verifier(std::move(*trial)) : nullptr;
  }();
  return verifier;
}

Verifier::Verifier(Trial trial)
    : trial_(std::move(trial)), draws_([this](const std::string& operation) {
        note({Seen::Doubt, 0, concat("the random numbers of ", operation)});
      }) {
  if (trial_.role != Trial::Role::Reference) expected_ = load_record(1);
  if (expected_) draws_.expect(expected_->draws);
  switch_dropout_off();
  intercept_draws(draws_);
}

std::optional<StepRecord> Verifier::load_record(int step) const {
  const Path file = trial_.record_of(step);
  return std::filesystem::exists(file) ? std::optional(StepRecord::load(file)) : std::nullopt;
}

std::optional<std::uint64_t> Verifier::seed_if_unseeded() const {
  // People choose small seeds, and LibTorch a random one of 53 bits.
  if (initial_seed() <= UINT32_MAX) return std::nullopt;
  const std::uint64_t seed = stable_hash(environment_variable("RANK").value_or("0")) % UINT32_MAX;
  at::manual_seed(seed);
  return seed;
}

std::vector<std::int64_t> Verifier::split(std::int64_t samples, int rank, int ranks,
                                          bool by_turns) {
  const Split split{rank, ranks, /*is_uneven=*/trial_.role == Trial::Role::Uneven, by_turns};
  std::vector<std::int64_t> shares(ranks);
  for (int other = 0; other < ranks; ++other) shares[other] = split.count(samples, other);
  if (rank == 0)
    note({Seen::Split, static_cast<double>(samples), concat(samples), join(shares, " + ")});
  draws_.notice_batch(samples, split);
  return split.positions(samples);
}

Path Verifier::in_place_of(const Path& checkpoints) const {
  const std::string name = std::filesystem::absolute(checkpoints).lexically_normal();
  if (name.starts_with(trial_.own_folder().string())) return checkpoints;  // A config job's.
  return trial_.own_folder() / concat("checkpoints-", stable_hash(name));
}

void Verifier::note(const Observation& observation) {
  const std::lock_guard lock(notes_mutex_);
  if (noted_.emplace(observation.kind, observation.name).second) trial_.report({observation});
}

void Verifier::give_up(const std::string& reason) {
  note({Seen::Obstacle, 0, reason});
  end_process();
}

void Verifier::begin_replica(const Group& group, int replica, const NamedTensors& parameters) {
  if (group.size() != trial_.size()) {
    give_up(concat("a Replica's group has ", group.size(), " ranks where the job has ",
                   trial_.size(), ", and verify follows only replicas of the whole job"));
  }
  note({Seen::Replica});
  follow_replica(replica, parameters);
  if (trial_.role != Trial::Role::Control || !expected_) return;
  for (const auto& [name, tensor] : parameters) add_rounding_error(tensor, expected_->epsilon);
}

void Verifier::follow_replica(int replica, const NamedTensors& parameters) {
  parameters_[replica] = parameters;
}

StepRecord Verifier::describe(const Group& group, const EndedStep& step, const Call& call) {
  StepRecord record{.replica = step.replica,
                    .applies = step.applies,
                    .loss = step.loss.defined() ? step.loss.cpu() : at::Tensor(),
                    .counts = step.counts,
                    .gradients = step.gradients,
                    .draws = draws_.end_step()};
  forward_.move_to(record, group, call);
  for (const auto& [replica, parameters] : parameters_) {
    for (const auto& [name, tensor] : parameters) {
      record.weights.emplace_back(replica == 1 ? name : concat(name, " of replica ", replica),
                                  sample_of(tensor));
    }
  }
  // A queue of gathered values has the same ones on any number of ranks, in another order.
  for (const auto& [name, buffer] : step.buffers) {
    if (buffer.layout() != at::kStrided || buffer.is_quantized() || buffer.is_meta()) continue;
    record.buffers.emplace_back(name, sample_of(std::get<0>(as_doubles(buffer).sort())));
  }
  return record;
}

bool Verifier::is_last(const EndedStep& step, bool overflowed) {
  return overflowed ? ++overflows_ > kMostOverflows : ++finite_steps_[step.replica] >= trial_.steps;
}

std::optional<StepRecord> Verifier::end_step(const Group& group, const EndedStep& step,
                                             const Call& call) {
  StepRecord own = describe(group, step, call);
  const std::string name =
      concat("step ", step.number, step.replica == 1 ? "" : concat(" of replica ", step.replica));
  std::vector<Observation> seen{{Seen::Step, own.epsilon, name, step.place}};
  std::optional<StepRecord> reference = std::exchange(expected_, std::nullopt);
  ++steps_;

  if (trial_.role == Trial::Role::Reference) {
    is_done_ = own.is_last =
        is_last(step, own.has_overflowed()) &&
        (steps_ >= kMostStepsForOneUpdate || has_updated(load_record(1).value_or(own), own));
    own.save(trial_.record_of(steps_));
  } else if (!reference || reference->replica != own.replica) {
    seen.push_back({Seen::Schedule, 1});
    reference.reset();
    is_done_ = true;
  } else {
    seen[0].value = std::max(own.epsilon, reference->epsilon);
    if (group.rank() == 0) comparison_.compare(own, *reference, seen);
    is_done_ = reference->is_last || own.applies != reference->applies;
    expected_ = load_record(steps_ + 1);
    if (expected_) draws_.expect(expected_->draws);
  }
  if (group.rank() == 0) trial_.report(seen);
  if (trial_.role == Trial::Role::Control && reference) {
    for (const auto& [_, gradient] : reference->gradients) {
      add_rounding_error(gradient, epsilon_of(gradient.scalar_type()));
    }
  }
  return reference;
}

void Verifier::stop_if_done(const Group& group, const Call& call) {
  if (!is_done_) return;
  if (group.rank() == 0) note({Seen::Stop});
  group.barrier(call);
  end_process();
}

}  // namespace allstep::detail
