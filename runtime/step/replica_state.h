#pragma once

#include <allstep/replica.h>

#include <exception>

#include "runtime/reducer/bucket_order.h"
#include "runtime/step/buffer_sync.h"

namespace allstep::detail {

/// The protocol of a step.
///
/// Opening it sums the ranks' weights, so that each backward can be seeded with its share of the
/// total. Closing it tells all ranks which parameters were used and whether any rank had trouble,
/// so that all take the same decision. Both are small collectives on the host.
class ReplicaState {
 public:
  ReplicaState(Group group, Model model, const ReplicaOptions& options, const Call& call);

  void begin_step(const std::vector<double>& weights, int micro_batches, const Call& call);
  /// No terms stand for skip().
  void backward(const std::vector<Term>& terms, const Call& call);
  /// Throws if a step is open.
  void require_between_steps(const char* action, const Call& call) const;

  const Group& group() const { return group_; }
  Gradients& gradients() { return gradients_; }
  std::int64_t steps() const { return steps_; }
  const StepResult& last_step() const { return last_step_; }
  double loss_scale() const { return loss_scale_; }
  const at::Generator& shared_generator() const { return shared_generator_; }

  void save(StateWriter& writer) const;
  void load(const StateReader& reader);

 private:
  struct Step {
    std::vector<double> declared;  ///< This rank's weights.
    std::vector<double> given;     ///< Those of its micro-batches so far.
    std::vector<double> totals;
    int micro_batches = 0;
    int done = 0;
    bool had_samples = false;
  };

  void open(const std::vector<double>& weights, int micro_batches, const Call& call);
  void run_micro_batch(const std::vector<Term>& terms, const Call& call);
  void close(const std::exception_ptr& failure, const Call& call);
  /// Runs a part of an open step, and closes the step if that throws or was the last part.
  void advance(const std::function<void()>& part, const Call& call);
  bool has_graph_collectives() const;
  void update_loss_scale(bool finite);
  void seed_generators(int phase) const;
  Call labelled(const Call& call, const char* what) const;

  Group group_;
  Model model_;
  ReplicaOptions options_;
  int number_;  ///< Among the group's replicas, from 1.
  Gradients gradients_;
  BucketOrder order_;
  Reducer reducer_;
  BufferShapes first_buffer_shapes_ = shapes_of(model_.buffers());

  std::optional<Step> step_;
  StepResult last_step_;
  std::int64_t steps_ = 0;
  std::uint64_t seed_ = 0;
  at::Generator shared_generator_;
  double loss_scale_ = 1;
  std::int64_t finite_steps_ = 0;
  std::uint64_t graph_collectives_seen_ = 0;
  bool warned_of_accumulation_ = false;
};

}  // namespace allstep::detail
