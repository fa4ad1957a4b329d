#pragma once

#include <allstep/replica.h>

#include <exception>

#include "runtime/checkpoint/model_state.h"
#include "runtime/reducer/bucket_order.h"
#include "runtime/reducer/exposure.h"
#include "runtime/reducer/reducer.h"
#include "runtime/step/buffer_sync.h"
#include "runtime/step/finite_guard.h"
#include "runtime/step/outside_gradients.h"
#include "runtime/step/random.h"
#include "runtime/step/replica_check.h"

namespace allstep::detail {

/// The protocol of a step: open, backward, close, commit, and then clipping and the update.
///
/// Opening sums the ranks' weights, so that each backward can be seeded with its share of the
/// total. Closing tells all ranks which parameters were used and whether any rank had trouble, so
/// that all take the same decision. Both are small collectives on the host. Nothing outside the
/// buckets changes before the commit.
class ReplicaState {
 public:
  /// The latest of allstep's optimizers that was made for the replica.
  struct Updater {
    const void* identity = nullptr;
    bool sharded = false;
    std::vector<int> groups;  ///< For each parameter, or -1 if the optimizer lacks it.
  };

  // replica_state.cpp
  ReplicaState(Group group, Model model, const ReplicaOptions& options, const Call& call);

  const Group& group() const { return group_; }
  const Parameters& parameters() const { return parameters_; }
  Exchange& exchange() const { return gradients_.exchange(); }
  FiniteGuard& finite_guard() { return guard_; }
  at::Tensor found_inf() const {
    return guard_.found_inf(/*sums_confirmed=*/before_update_ != nullptr);
  }
  RandomStreams& random() { return random_; }
  Updater& updater() { return updater_; }
  std::int64_t steps() const { return steps_; }
  const StepResult& last_step();

  /// The model's distinct parameters, which may have changed since the last step.
  std::vector<at::Tensor> current_parameters();

  /// Collective, between steps. Follows the model, and gives new parameters rank 0's values.
  void follow_model(const Call& call);
  /// Collective, between steps. Lays out the buckets for the updater, with one for each of `also`.
  void lay_out(const std::vector<int>& also, const Call& call);

  /// Collective.
  void save(StateWriter& writer);
  void load(const StateReader& reader);
  /// For a job that resumes from another's kind of checkpoint, so that its random streams go on.
  void continue_at(std::int64_t steps);
  /// Holds for the saves that follow.
  void leave_out(LeftOut parameters) { left_out_ = std::move(parameters); }

  // replica_step.cpp
  void begin_step(const std::vector<double>& weights, int micro_batches, const Call& call);
  /// No terms stand for skip().
  void backward(const std::vector<Term>& terms, bool retain_graph, const Call& call);
  /// Throws if a step has begun and not ended.
  void require_between_steps(const char* action, const Call& call) const;

  // replica_update.cpp
  /// Collective.
  at::Tensor clip(double max_norm, const Call& call);

  /// What a sharded optimizer's ranks must agree on. `explain` is collective, and throws.
  struct Settings {
    std::uint64_t digest = 0;
    std::function<void()> explain;
  };
  struct Ready {
    std::vector<int> present;  ///< The parameters that have a gradient.
    bool weights_were_written = false;
  };
  /// Collective if sharded. `after_step`: whether there has been one since the caller's last
  /// update.
  Ready before_update(const Settings& settings, bool after_step, const Call& call);
  void after_update();

  /// For an optimizer that is not allstep's. Collective if the ranks suspect their weights, unless
  /// it returns false: the gradients come from no step.
  bool before_stock_update(const Call& call);
  /// Keeps that optimizer from applying gradients that are not finite. One that `takes_found_inf`
  /// must be given the result, if it is defined. For any other this waits for the device.
  at::Tensor guard_stock_update(bool takes_found_inf);
  /// Collective. Throws unless such gradients are the same on all ranks.
  void require_equal_gradients(const Call& call);

  // replica_recovery.cpp
  /// Between these two the job can lose a rank. `before_update` is collective, and comes once a
  /// step, at the last moment at which the weights are known to be unchanged.
  void start_recovering(std::function<void(const Call&)> before_update);
  void stop_recovering();
  std::function<void()> keep_modes() const { return model_.keep_modes(); }
  /// Meanwhile, waits for the device's collectives, and throws if one has failed.
  void confirm_results();

  void mark();
  /// Brings back all of the mark but the weights.
  void rewind();
  std::int64_t steps_since_mark() const { return steps_ - mark_->steps; }
  bool has_other_weights();
  /// Whether one step has ended since the mark, and no other has begun.
  bool has_taken_one_step() const;
  bool has_unapplied_gradients() const;

  /// Lets go of the connection's work. Only follow_group() makes the replica usable again.
  void abandon_step();
  Value plan_for_peers() const;
  /// Collective. Starts anew on the group's new connection, by one rank's plan_for_peers().
  void follow_group(const Value& plan, const Call& call);

 private:
  struct Mark {
    std::int64_t steps = 0;
    NamedTensors buffers;
    Value guard;
    StepResult last_step;
    Fingerprints weights;
    bool updated = false;  ///< These two: since.
    bool began_another = false;
  };

  struct Step {
    std::vector<double> declared;  ///< This rank's weights.
    std::vector<double> given;     ///< Those of its micro-batches so far.
    int micro_batches = 0;
    int done = 0;
    bool had_samples = false;

    bool is_open = false;
    std::vector<double> totals;
    bool gated = false;     ///< Whether all ranks have an optimizer that takes found_inf().
    at::Tensor loss_scale;  ///< If the buckets keep it until they have been summed.
    OutsideGradients outside;
  };

  /// What all ranks know when a step has closed.
  struct Verdict {
    std::vector<std::uint8_t> uses;
    std::vector<int> with_samples;
    std::vector<int> not_finite;
    bool any_gradient = false;
    bool needs_plan = false;
  };

  bool model_has_changed();
  /// Collective. Returns the indices whose tensor is another now.
  std::vector<int> take_changed_model(const Call& call);
  void make_exchange(bool sharded, const Call& call);
  void make_reducer();
  bool updater_has_all() const;
  bool hears_of_updates() const { return knows_updates_ || updater_.identity != nullptr; }
  void require_membership(const Call& call) const;
  /// Collective if the job can lose a rank.
  void prepare_for_update(const Call& call);

  void start(const std::vector<double>& weights, int micro_batches, const Call& call);
  void open(const Call& call);
  /// Collective. Returns the first rank with samples, whose `held` then goes for those without.
  int choose_keeper(bool has_samples, std::vector<Held>& held, const Call& call);
  void follow_model_in_step(std::vector<Held>& held, const Call& call);
  /// Runs a part of an open step, and ends the step if that throws or was the last part.
  void advance(const std::function<void()>& part, const Call& call);
  void run_micro_batch(const std::vector<Term>& terms, bool retain_graph, const Call& call);
  Verdict close(Step& step, const Reducer::Outcome& outcome, bool failed, const Call& call);
  void commit(Step step, Reducer::Outcome outcome, const Verdict& verdict, const Call& call);
  /// Returns false if the step is known to be skipped.
  bool guard(const Step& step, const Reducer::Outcome& outcome, const Verdict& verdict,
             const Call& call);
  bool has_graph_collectives() const;
  Call labelled(const Call& call, const char* what) const;
  void warn_once(bool& warned, const std::function<std::string()>& message) const;

  /// Collective if sharded. Divides the `present` gradients, or leaves that to the update.
  void divide_gradients(const at::Tensor& divisor, const std::vector<int>& present,
                        const Call& call);
  bool update_can_divide() const;
  /// Collective if sharded. Puts what the user has done to `.grad` into the buckets.
  Ready settle(const Settings* update, bool after_step, const Call& call);

  Group group_;
  Model model_;
  ReplicaOptions options_;
  int number_;  ///< Among the group's replicas, from 1.
  FiniteGuard guard_;
  Parameters parameters_;
  RandomStreams random_;
  BucketOrder order_;
  Gradients gradients_;
  ReplicaCheck check_;
  OutsideParameters outside_parameters_;
  std::unique_ptr<Reducer> reducer_;
  BufferShapes first_buffer_shapes_ = shapes_of(model_.buffers());
  LeftOut left_out_;
  Updater updater_;
  ExposureWatch exposure_;

  std::optional<Step> step_;
  StepResult last_step_;
  std::int64_t steps_ = 0;
  std::optional<NamedTensors> changed_parameters_;  ///< Until all ranks have taken them.
  std::int64_t steps_with_this_model_ = 0;
  std::uint64_t graph_collectives_seen_ = 0;
  at::Tensor one_;

  bool updated_ = false;               ///< Since the last step, by any optimizer that is known.
  bool knows_updates_ = false;         ///< Whether there has been one.
  bool guards_stock_updates_ = false;  ///< Whether guard_stock_update() has been called.
  std::atomic<bool> plain_backward_ = false;  ///< Since the last step.
  int steps_without_gradient_ = 0;
  struct {
    bool accumulation = false;
    bool no_gradient = false;
    bool not_zeroed = false;
  } warned_;

  int generation_ = group_.state().connection.generation;
  std::function<void(const Call&)> before_update_;
  std::uint64_t confirmed_calls_ = 0;
  std::optional<Mark> mark_;
};

}  // namespace allstep::detail
