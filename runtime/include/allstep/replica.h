#pragma once

#include <ATen/core/Generator.h>
#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace torch::nn {
class Module;
}

namespace allstep {

class DistributedSampler;

namespace detail {
struct ReplicaState;
class ShardedParameters;

/// A batch norm layer that sees the global batch, and its buffers if it has any.
struct SyncedLayer {
  std::string name;  ///< The same on all ranks, and no other layer's.
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor batches_tracked;
  bool is_late = false;  ///< It has been training on one rank's share until now.
};

/// A model in any language. Buffers are asked for each time because modules may replace them.
struct Model {
  NamedTensors parameters;
  std::function<NamedTensors()> buffers = [] { return NamedTensors(); };
  /// The buffers that forward must change alike on all ranks, whether they are saved or not.
  std::function<NamedTensors()> compared_buffers = [] { return NamedTensors(); };
  /// What each rank keeps for itself, and is in none of the other lists. It is only saved.
  std::function<NamedTensors()> local_tensors = [] { return NamedTensors(); };
  /// The parameters, if any has been added, replaced, renamed or removed since the last call.
  std::function<std::optional<NamedTensors>()> changed_parameters = [] { return std::nullopt; };
  /// Whether a leaf that is no parameter of the model is meant to be trained, unlike an input.
  std::function<bool(const at::Tensor&)> is_trained = [](const at::Tensor&) { return true; };
  /// Throws the language's allstep error from within an operator, past LibTorch's own translation.
  void (*raise)(const char* message) = [](const char* message) { throw Error(message); };
  /// The result puts all modules back into training or evaluation mode, as they are now.
  std::function<std::function<void()>()> keep_modes = [] { return [] {}; };
  /// Puts all modules into evaluation mode.
  std::function<void()> eval = [] {};
  /// Lists the layers that see the global batch. The stock ones do so from now on if `stock_too`,
  /// and stop otherwise.
  std::function<std::vector<SyncedLayer>(const Group&, int replica, bool stock_too)> sync_layers =
      [](const Group&, int, bool) { return std::vector<SyncedLayer>(); };
  /// The parameters that FSDP2 has spread over the ranks, if any. They are not among `parameters`.
  std::shared_ptr<ShardedParameters> sharded;
  /// The names of the parameters whose gradients are expected to be sparse.
  std::vector<std::string> sparse;
};

Model model_on(torch::nn::Module& module, at::Device device);
}  // namespace detail

/// What all ranks do when one of them gets a gradient that is not finite.
///
/// No optimizer applies such a step. If one of allstep's has all trainable parameters, it holds its
/// update back on the GPU, and Stop throws up to two steps later. Otherwise the step waits for it.
enum class NonFinite : std::uint8_t {
  Auto,    ///< Skip with loss scaling, else Stop.
  Stop,    ///< Throw an Error that names the rank.
  Skip,    ///< Make optimizers do nothing in this step.
  Ignore,  ///< Do not check.
};

/// Whose samples a stock BatchNorm layer takes its statistics from, in training mode.
enum class BatchNormMode : std::uint8_t {
  Sync,   ///< All ranks', as in one process. Its forward and backward are then collective.
  Local,  ///< This rank's, which is faster but depends on the split.
};

/// Dynamic loss scaling for float16. Gradients are already unscaled when the step ends.
struct LossScaling {
  double initial = 65536;
  std::int64_t growth_interval = 2000;  ///< Finite steps until the scale doubles.
};

struct ReplicaOptions {
  /// The size of a gradient bucket. 0 has the sizes chosen so that little is left after backward.
  double bucket_mb = 0;
  /// Of the random streams. Unset: rank 0's torch::manual_seed().
  std::optional<std::uint64_t> seed;
  NonFinite non_finite = NonFinite::Auto;
  std::optional<LossScaling> loss_scaling;
  /// Whether each step ends by giving all ranks the buffers of the first one that had samples.
  bool sync_buffers = true;
  /// Whether steps and saves compare the ranks' weights and buffers, and throw if they differ.
  bool verify_replicas = true;
  /// Whether the default random generators get a stream for each step, rank and micro-batch.
  bool reseed = true;
  /// kBFloat16 or kFloat: wider gradients are rounded to this type on their way between the ranks.
  std::optional<at::ScalarType> wire;
  /// Unset: Sync, or what a resumed job was saved with.
  std::optional<BatchNormMode> batch_norm;
  /// Whether the first steps throw if a weight that is given contradicts the graph of its loss.
  bool check_weights = true;
};

/// A mean loss, and what it was averaged over on this rank: samples, tokens, boxes.
struct Term {
  at::Tensor loss;  ///< Ignored if the weight is 0, and may then be undefined.
  double weight = 0;
};

/// A loss in any of the forms that Replica::backward() takes.
using Losses = std::variant<at::Tensor, NamedTensors, std::vector<Term>>;

/// What an evaluation measures on one micro-batch.
struct Figure {
  /// A value for each sample, token or other thing. The figure is the mean of them all.
  Figure(at::Tensor values) : values(std::move(values)) {}
  /// A mean over `weight` things.
  Figure(at::Tensor mean, double weight) : values(std::move(mean)), weight(weight) {}

  at::Tensor values;
  std::optional<double> weight;
};
using Figures = std::map<std::string, Figure>;

/// What all ranks know of a step when it ends.
struct StepResult {
  /// What each term was a mean or a sum over, on all ranks. Empty if all ranks skipped.
  std::vector<double> weights;
  std::vector<int> non_finite_ranks;  ///< If there are any, the step was skipped.
  /// The loss of the global batch, in float64 on the group's device. Undefined if it adds up terms
  /// with different counts whose values the graph has not kept: pass those by name.
  at::Tensor loss;
};

/// Keeps one model the same on all ranks, and gives it the gradients of the global batch.
///
/// A step adds the gradient that the loss would have in one process. It is one call of
/// forward_backward(), backward() or skip() on every rank, or begin_step() and one of the last two
/// for each micro-batch. Forward is not wrapped: call the model as always.
///
/// In training, the default random generators have a stream for each step, rank and micro-batch, so
/// that dropout differs between ranks and repeats after a resume. Elsewhere the ranks draw alike.
class Replica : public detail::Stateful {
 public:
  /// Collective. Moves the module to the group's device and gives it rank 0's parameters and
  /// buffers. The module must outlive the replica.
  Replica(const Group& group, torch::nn::Module& module, const ReplicaOptions& options = {},
          const Call& call = {})
      : Replica(group, detail::model_on(module, group.device()), options, call) {}

  /// The same for a module holder or a shared_ptr.
  template <typename Holder>
    requires requires(Holder& holder) { holder->named_parameters(); }
  Replica(const Group& group, Holder& holder, const ReplicaOptions& options = {},
          const Call& call = {})
      : Replica(group, *holder, options, call) {}

  Replica(const Group& group, detail::Model model, const ReplicaOptions& options, const Call& call);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica() override;

  using Indices = std::vector<std::int64_t>;

  /// Collective. All of a step before the update, for a `share` that the `sampler` gave, even an
  /// empty one. Calls `compute_loss` for the samples of each micro-batch, at times more than once,
  /// and returns the loss of the global batch. If that throws on one rank, all ranks throw.
  at::Tensor forward_backward(const std::function<Losses(const Indices&)>& compute_loss,
                              const Indices& share, const DistributedSampler& sampler,
                              const Call& call = {});
  /// The same for a batch of LibTorch's loader, which is moved to the group's device. Its tensors
  /// are undefined if the share is empty.
  template <typename Example, std::invocable<const Example&> Compute>
    requires requires(const Example& batch) { batch.data.to(batch.target.device()); }
  at::Tensor forward_backward(const Compute& compute_loss, const Example& batch,
                              const Call& call = {}) {
    const auto on_device = [&]() -> Losses {
      return compute_loss(
          Example{batch.data.to(group().device()), batch.target.to(group().device())});
    };
    return forward_backward_whole(on_device, batch.data.defined(), call);
  }

  /// Collective. Calls `measure` on each micro-batch of one pass over the `sampler`, in evaluation
  /// mode and without gradients. All ranks get each figure's mean over the whole data set.
  std::map<std::string, double> evaluate(const std::function<Figures(const Indices&)>& measure,
                                         const DistributedSampler& sampler, const Call& call = {});

  /// Collective. Opens a step of `micro_batches` calls, in which ranks may differ. With none the
  /// step ends at once. The counts of the loss's terms must stay in proportion from call to call.
  void begin_step(std::integral auto micro_batches, const Call& call = {}) {
    begin_step_without_weights(static_cast<int>(micro_batches), call);
  }
  /// The same for any terms: this rank's counts will add up to `weights`, one for each mean.
  void begin_step(const std::vector<double>& weights, int micro_batches, const Call& call = {});

  /// Collective if it opens or ends a step. Takes the place of loss.backward(). Each term's count
  /// is read from the graph, and all ranks throw if that leaves the gradient in doubt.
  void backward(const at::Tensor& loss, const Call& call = {});
  /// The same for a sum of losses. Their names match them between ranks, which may lack some.
  void backward(const NamedTensors& losses, const Call& call = {});
  /// The same for a mean over `weight` things, whose graph need not show that.
  void backward(const at::Tensor& loss, double weight, const Call& call = {});
  /// The same for a sum of up to 32 such means, which all ranks give in the same order.
  void backward(const std::vector<Term>& terms, const Call& call = {});
  /// The same, but the graph can be used again, as after loss.backward({}, true).
  void backward_retaining_graph(const at::Tensor& loss, const Call& call = {});
  void backward_retaining_graph(const std::vector<Term>& terms, const Call& call = {});
  /// Takes the place of forward and backward on a rank that has no samples.
  void skip(const Call& call = {});

  /// Collective. Scales the gradients down to a global 2-norm of `max_norm`, sharded or not, and
  /// returns the norm that they had.
  at::Tensor clip_grad_norm(double max_norm, const Call& call = {});

  const Group& group() const;
  /// How many steps have ended.
  std::int64_t steps() const;
  /// Where steps that are not finite are skipped, these three wait for the device. So does
  /// last_step() for counts that lie there.
  const StepResult& last_step() const;
  double loss_scale() const;
  /// How many steps of this replica object were skipped for not being finite.
  std::int64_t skipped_steps() const;
  /// A CPU generator that starts each micro-batch in a state that depends on the step alone.
  at::Generator shared_generator() const;

  detail::StateDict state_dict(detail::Scope scope) override;
  void load_state_dict(const detail::StateSource& source, detail::Scope scope) override;

  const std::shared_ptr<detail::ReplicaState>& state() const { return state_; }

 private:
  at::Tensor forward_backward_whole(const std::function<Losses()>& compute_loss, bool has_samples,
                                    const Call& call);
  void begin_step_without_weights(int micro_batches, const Call& call);

  std::shared_ptr<detail::ReplicaState> state_;
};

}  // namespace allstep
