#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include <allstep/replica.h>
#include "runtime/context/autograd.h"
#include "runtime/reducer/bucket_order.h"
#include "runtime/reducer/buckets.h"
#include "runtime/reducer/gradients.h"

namespace allstep::detail {

/// Gradients that the user set, each with its parameter's index. They count once.
using ExternalGrads = std::vector<std::pair<int, at::Tensor>>;

/// Takes gradients from backward into their buckets, sums those over the ranks, and shows the
/// result in `.grad`. A step is open(), collect() for each micro-batch, and finish().
///
/// All ranks make the same calls, even if their graphs differ. So where the model has collectives
/// of its own, a bucket does not leave when it is full, but before an agreed one of them.
class Reducer {
 public:
  struct Settings {
    bool sharded = false;
    bool check_finite = false;
    bool check_hooks = false;
    /// If defined, the buckets hold the gradients times this, until they have been summed.
    at::Tensor loss_scale;
    int source_rank = 0;  ///< The rank that contributes what all ranks have.
    Call call;            ///< Of the buckets' collectives.
  };

  /// What this rank knows when its buckets have been reduced.
  struct Outcome {
    Buckets buckets;
    std::vector<int> arrivals;     ///< When each parameter's gradient last came, from 1.
    ExternalGrads external_grads;  ///< Those that were set within the step.
    /// After how many of the model's collectives each bucket was full, if any was later than
    /// planned.
    std::vector<std::int64_t> full_after;
  };

  /// Collective. `on_plain_gradient` hears of each backward that reaches a parameter and is no
  /// replica's. `sparse` names the parameters whose gradients are expected to be sparse.
  Reducer(Comm& group, const Parameters& parameters, const std::vector<int>& sparse,
          const ReplicaOptions& options, LazyGradient::Raise raise,
          std::function<void()> on_plain_gradient, const Call& call);

  BucketOrder& order() { return order_; }
  const BucketOrder& order() const { return order_; }
  Gradients& gradients() { return gradients_; }
  Exchange& exchange() const { return gradients_.exchange(); }

  /// Collective. Makes new buckets if the order or the sharding has changed. `place_weights`
  /// also moves the weights to where updates want them.
  void rebuild(bool sharded, const Call& call, bool place_weights = false);
  /// Says whether a parameter's sparse gradients go into its bucket, for an update that needs that.
  void make_dense(int index, bool dense);
  /// Collective, between steps. Gives a bucket to each standalone gradient that should have been
  /// made dense, and keeps the values of all gradients.
  void move_into_buckets(const Group& group, const Call& call);
  /// Drops the open step and its collectives, whose connection has failed.
  void abandon();

  /// Collective. Starts a step from what `.grad` held.
  void open(Settings settings, const std::vector<GradState>& grads, const Call& call);
  /// Runs `backward`, whose gradients count `scale` times. With `may_send`, full buckets leave
  /// meanwhile, so it must be the step's last.
  void collect(const std::function<void()>& backward, const Factor& scale, bool may_send);
  /// Collective. Sends the buckets that are left, and joins all.
  Outcome finish();
  /// Collective. Sums the spills, and shows the gradients in `.grad`. Returns who has one.
  std::vector<int> publish(const Group& group, Outcome& outcome,
                           std::span<const std::uint8_t> agreed_uses);

  /// Collective. Plans when buckets leave beside the model's collectives, from the ranks' outcomes.
  void plan(const Outcome& outcome, const Call& call);

 private:
  /// Puts hooks on the parameters' accumulators, where there are none or autograd has made new
  /// ones.
  void watch_parameters();
  void carry_over(const std::vector<GradState>& grads, Exchange& previous);
  bool is_made_dense(int index) const;
  bool stays_sparse(int index, const at::Tensor& gradient) const;
  void add(int index, const at::Tensor& gradient, const Factor& scale);
  /// For a gradient that all ranks have, and that counts once.
  void add_global(int index, const at::Tensor& gradient);
  bool offer(int index, const at::Tensor& gradient);
  void receive(int index, const at::Tensor& gradient);
  void send_what_is_due();
  /// Takes what has got into `.grad` within the step, past the hooks or from outside.
  void take_stray_gradients(bool from_backward);

  Comm& group_;
  const Parameters& parameters_;
  TrainingContext& context_;
  std::optional<at::ScalarType> wire_;
  BucketOrder order_;
  Gradients gradients_;
  std::function<void()> on_plain_gradient_;
  std::vector<std::uint8_t> made_dense_;  ///< By parameter.

  std::mutex mutex_;  ///< Autograd calls from threads of its own.
  int source_rank_ = 0;
  std::optional<Outcome> step_;
  bool collecting_ = false;
  bool sending_ = false;
  bool check_hooks_ = false;
  Factor scale_;
  Factor outside_scale_;               ///< For gradients that did not come from the scaled loss.
  std::vector<std::uint8_t> awaited_;  ///< By parameter.
  std::vector<int> missing_;           ///< By bucket.
  int arrived_ = 0;
  std::int64_t collectives_ = 0;  ///< The model's, in this step's backward.
  std::vector<std::int64_t> due_after_;
  std::shared_ptr<const Layout> planned_for_;
  std::vector<std::unique_ptr<GradientHook>> hooks_;
};

}  // namespace allstep::detail
