#pragma once

#include <ATen/core/Generator.h>
#include <allstep/replica.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/replica/stream_switch.h"

namespace allstep::detail {

/// The streams that a replica gives the default generators, which keep the user's seed as their
/// initial_seed(). If that changes, the ranks' own streams follow from the new one.
class RngStreams {
 public:
  /// Collective. Two models with one seed, as in a GAN, must not restart each other's stream, so
  /// the streams depend on the names and sizes of the `model`'s parameters too.
  RngStreams(const Group& group, const ReplicaOptions& options,
             std::vector<std::pair<std::string, std::int64_t>> model, const Call& call);

  RngStreams(const RngStreams&) = delete;
  RngStreams& operator=(const RngStreams&) = delete;
  ~RngStreams() { switch_.detach(*this); }

  /// `number` counts the micro-batches of a step from 1, and is for those that are told of in time.
  void begin_micro_batch(int number);
  /// Starts the default generators on a stream that follows from the step and `key`, whatever the
  /// rank. Returns a seed for other generators, unless those are to be left alone.
  std::optional<std::uint64_t> begin_fixed_micro_batch(std::int64_t key);
  /// The seed that the user has set since the replica was made, if any.
  std::optional<std::uint64_t> later_seed();
  /// For the step's collective. If any rank says true, all must tell end_step().
  bool has_drawn() const { return reseeds_ && switch_.has_drawn(); }
  /// `steps` is how many have ended.
  void end_step(std::int64_t steps, bool any_rank_has_drawn);

  /// Starts the default generators on this rank's stream of the step. Phase 0 is the first.
  void start_own(int phase);
  /// Starts them on a stream of the step that all ranks have.
  void start_common();

  /// Between these two calls, which nest, the default generators draw the same on all ranks.
  void share();
  void stop_sharing();

  const at::Generator& shared_generator() const { return shared_generator_; }

  void add_to(StateDict& state, Scope scope) const;
  /// Also starts `step`.
  void load(const StateSource& source, Scope scope, std::int64_t step);
  /// Returns what brings the streams back to this point, apart from the default generators.
  std::function<void()> keep();

 private:
  void load_seeds(const StateSource& source);
  void begin_step(std::int64_t step);
  std::uint64_t for_model(std::uint64_t seed) const;
  void notice_manual_seed();
  std::uint64_t seed_of_step();

  const Group& group_;
  StreamSwitch& switch_;
  std::int64_t step_ = 0;
  bool reseeds_;
  bool has_own_seed_;
  std::vector<std::pair<std::string, std::int64_t>> model_;
  std::uint64_t seed_ = 0;
  at::Generator shared_generator_;

  std::uint64_t users_seed_ = 0;
  std::optional<std::int64_t>
      seeded_at_;  ///< The step at which the user set it, if that was later.
  std::uint64_t users_seed_for_model_ = 0;
  std::uint64_t stream_ = 0;
  /// The seed that the last of the default generators had before the current fixed micro-batch.
  std::optional<std::uint64_t> outer_seed_;

  std::uint64_t next_shared_ = 0;
  int sharing_ = 0;
  std::vector<at::Tensor> own_states_;
};

}  // namespace allstep::detail
