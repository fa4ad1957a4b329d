#pragma once

#include <allstep/detail/update_rule.h>
#include <allstep/replica.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

namespace allstep {

// Names, defaults and formulas are those of torch.optim. With `master_weights`, float16 and
// bfloat16 parameters are updated through a float32 copy and float32 moments, so that small updates
// add up.

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool master_weights = false;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool master_weights = false;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool master_weights = false;
};

/// Whether each rank holds the state of, and updates, only its slice of the parameters (ZeRO 1).
///
/// No rank then has the whole gradient. On shared memory, using `.grad` puts it together in a copy;
/// elsewhere that throws. Replica::clip_grad_norm() needs neither. The optimizer must be the
/// replica's only one.
enum class Sharding : std::uint8_t {
  Auto,  ///< On for several ranks on GPUs or shared memory, if it has all trainable parameters.
  On,
  Off,
};

template <typename Options>
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  Options options;
};

namespace detail {

class OptimizerState;

/// An update rule, as torch::optim's parameter groups hold their options.
struct Hyperparameters : torch::optim::OptimizerOptions {
  Hyperparameters(const SGDOptions& options);
  Hyperparameters(const AdamOptions& options);
  Hyperparameters(const AdamWOptions& options);

  std::unique_ptr<OptimizerOptions> clone() const override;
  double get_lr() const override { return rule.lr; }
  void set_lr(double rate) override { rule.lr = rate; }

  UpdateRule rule;
};

}  // namespace detail

/// The base of SGD, Adam and AdamW. LibTorch's schedulers work on it.
class Optimizer : public torch::optim::Optimizer, public detail::Stateful {
 public:
  ~Optimizer() override;

  /// Collective if sharded. Parameters without a gradient are left alone.
  void step(const Call& call = {});
  at::Tensor step(LossClosure closure) override;

  /// Sets the learning rate of every group.
  void set_lr(double rate);
  bool sharded() const;
  /// The size of this rank's momentum and moment estimates.
  std::size_t state_bytes() const;

  detail::StateDict state_dict(detail::Scope scope) override;
  void load_state_dict(const detail::StateSource& source, detail::Scope scope) override;

  /// Both throw: Checkpoints stores the state, in a form that any number of ranks can load.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  using Groups = std::vector<ParameterGroup<detail::Hyperparameters>>;

  static Groups whole(const Replica& replica, const detail::Hyperparameters& options);

  Optimizer(Replica& replica, const Groups& groups, Sharding sharding, const Call& call);

  detail::OptimizerState& shards() const { return *shards_; }

 private:
  std::unique_ptr<detail::OptimizerState> shards_;
};

/// The constructors are collective.
template <typename Options>
class BasicOptimizer : public Optimizer {
 public:
  /// For all of the replica's parameters.
  explicit BasicOptimizer(Replica& replica, const Options& options = {},
                          Sharding sharding = Sharding::Auto, const Call& call = {})
      : Optimizer(replica, whole(replica, options), sharding, call) {}

  /// An empty `{}` comes here, but means the default options.
  BasicOptimizer(Replica& replica, std::initializer_list<ParameterGroup<Options>> groups,
                 Sharding sharding = Sharding::Auto, const Call& call = {})
      : Optimizer(replica, groups.size() == 0 ? whole(replica, Options()) : generic(groups),
                  sharding, call) {}

  // A template, or GCC 12 would take {.lr = 0.1} for a vector too.
  template <std::same_as<std::vector<ParameterGroup<Options>>> Vector>
  BasicOptimizer(Replica& replica, const Vector& groups, Sharding sharding = Sharding::Auto,
                 const Call& call = {})
      : Optimizer(replica, generic(groups), sharding, call) {}

 private:
  static Groups generic(const std::vector<ParameterGroup<Options>>& groups) {
    Groups result;
    for (const auto& group : groups) result.push_back({group.parameters, group.options});
    return result;
  }
};

using SGD = BasicOptimizer<SGDOptions>;
using Adam = BasicOptimizer<AdamOptions>;
using AdamW = BasicOptimizer<AdamWOptions>;

}  // namespace allstep
