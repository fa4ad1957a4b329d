// All that needs torch::optim, whose headers are slow to compile.

#include <ATen/ops/from_blob.h>
#include <allstep/checkpoints.h>
#include <allstep/optimizers.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/serialize/archive.h>

#include <sstream>

#include "common/text.h"
#include "runtime/optim/optimizer_state.h"
#include "runtime/optim/stock_optimizer.h"

namespace allstep {
namespace detail {

Hyperparameters::Hyperparameters(const SGDOptions& options)
    : rule{.algorithm = Algorithm::Sgd,
           .lr = options.lr,
           .weight_decay = options.weight_decay,
           .beta1 = options.momentum,
           .dampening = options.dampening,
           .nesterov = options.nesterov,
           .master_weights = options.master_weights} {}

Hyperparameters::Hyperparameters(const AdamOptions& options)
    : rule{.algorithm = Algorithm::Adam,
           .lr = options.lr,
           .weight_decay = options.weight_decay,
           .beta1 = options.beta1,
           .beta2 = options.beta2,
           .eps = options.eps,
           .master_weights = options.master_weights} {}

Hyperparameters::Hyperparameters(const AdamWOptions& options)
    : rule{.algorithm = Algorithm::AdamW,
           .lr = options.lr,
           .weight_decay = options.weight_decay,
           .beta1 = options.beta1,
           .beta2 = options.beta2,
           .eps = options.eps,
           .master_weights = options.master_weights} {}

std::unique_ptr<torch::optim::OptimizerOptions> Hyperparameters::clone() const {
  return std::make_unique<Hyperparameters>(*this);
}

}  // namespace detail

namespace {

detail::OptimizerState::Groups rules_of(const Optimizer& optimizer) {
  detail::OptimizerState::Groups groups;
  for (const auto& group : optimizer.param_groups()) {
    const auto* options = dynamic_cast<const detail::Hyperparameters*>(&group.options());
    if (options == nullptr) {
      throw Error("a group added to an allstep optimizer cannot have torch::optim's options");
    }
    groups.push_back({&group.params(), options->rule});
  }
  return groups;
}

template <typename Groups>
std::unique_ptr<torch::optim::OptimizerOptions> defaults_of(const Groups& groups) {
  if (groups.empty()) throw Error("an optimizer needs at least one group of parameters");
  return groups[0].options.clone();
}

[[noreturn]] void refuse_archive() {
  throw Error("an allstep optimizer is saved and loaded by allstep::Checkpoints");
}

/// Reaches the one piece of state that LibTorch's schedulers have.
struct SchedulerAccess : torch::optim::LRScheduler {
  static unsigned& steps(LRScheduler& scheduler) {
    return scheduler.*&SchedulerAccess::step_count_;
  }
};

}  // namespace

Optimizer::Groups Optimizer::whole(const Replica& replica, const detail::Hyperparameters& options) {
  return {{replica.state()->model.current_parameters(), options}};
}

Optimizer::Optimizer(Replica& replica, const Groups& groups, Sharding sharding, const Call& call)
    : torch::optim::Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                              defaults_of(groups)) {
  for (const auto& group : groups) {
    param_groups_.emplace_back(group.parameters, group.options.clone());
  }
  std::optional<bool> shard;
  if (sharding != Sharding::Auto) shard = sharding == Sharding::On;
  shards_ = std::make_unique<detail::OptimizerState>(replica.state(), rules_of(*this), shard, call);
}

Optimizer::~Optimizer() = default;

void Optimizer::step(const Call& call) { shards_->step(rules_of(*this), call); }

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss = closure ? closure() : at::Tensor();
  step();
  return loss;
}

void Optimizer::set_lr(double rate) {
  for (auto& group : param_groups_) group.options().set_lr(rate);
}

bool Optimizer::sharded() const { return shards_->sharded(); }
std::size_t Optimizer::state_bytes() const { return shards_->bytes(); }

detail::StateDict Optimizer::state_dict(detail::Scope scope) {
  detail::StateDict state =
      scope == detail::Scope::Rollback ? detail::StateDict() : shards_->state_dict();
  List rates;
  for (const auto& group : param_groups_) rates.emplace_back(group.options().get_lr());
  state.fields.push_back({"lr", std::move(rates)});
  return state;
}

void Optimizer::load_state_dict(const detail::StateSource& source, detail::Scope scope) {
  const List rates = source.get("lr").as<List>();
  // A group that was added after the rollback point stays.
  if (scope != detail::Scope::Rollback && rates.size() != param_groups_.size()) {
    throw Error(detail::concat("the saved optimizer has ", rates.size(),
                               " groups of parameters, not ", param_groups_.size()));
  }
  shards_->load_state_dict(source, scope);
  for (std::size_t group = 0; group < rates.size(); ++group) {
    param_groups_.at(group).options().set_lr(rates[group].as<double>());
  }
}

void Optimizer::save(torch::serialize::OutputArchive& /*archive*/) const { refuse_archive(); }
void Optimizer::load(torch::serialize::InputArchive& /*archive*/) { refuse_archive(); }

void Checkpoints::track(const std::string& name, Optimizer& optimizer) {
  track(name, static_cast<detail::Stateful&>(optimizer));
}

void Checkpoints::track(const std::string& name, torch::optim::Optimizer& optimizer) {
  if (auto* ours = dynamic_cast<Optimizer*>(&optimizer)) return track(name, *ours);
  track_value(name, detail::stock_optimizer_state(optimizer));
}

void Checkpoints::track(const std::string& name, torch::optim::LRScheduler& scheduler) {
  unsigned& steps = SchedulerAccess::steps(scheduler);
  track(
      name, [&steps] { return Value(steps); },
      [&steps](const Value& saved) { steps = saved.as<std::int64_t>(); });
}

}  // namespace allstep
