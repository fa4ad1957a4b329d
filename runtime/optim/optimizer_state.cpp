#include "runtime/optim/optimizer_state.h"

#include <ATen/core/grad_mode.h>
#include <allstep/trace.h>

#include <algorithm>
#include <bit>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/fingerprint.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/kernels/rule.h"
#include "runtime/objects/shared_settings.h"

namespace allstep::detail {
namespace {

std::array<std::pair<const char*, double>, 8> options_of(const UpdateRule& rule) {
  return {{{"algorithm", static_cast<double>(rule.algorithm)},
           {"lr", rule.lr},
           {"weight_decay", rule.weight_decay},
           {rule.algorithm == Algorithm::Sgd ? "momentum" : "beta1", rule.beta1},
           {"beta2", rule.beta2},
           {"eps", rule.eps},
           {"dampening", rule.dampening},
           {"nesterov", rule.nesterov ? 1 : 0}}};
}

/// Plain SGD on a whole parameter. With a sparse gradient it touches only that one's rows.
void descend(const at::Tensor& parameter, double rate, const at::Tensor& found_inf) {
  at::Tensor gradient =
      parameter.grad().is_sparse() ? parameter.grad().coalesce() : parameter.grad();
  if (found_inf.defined()) {
    gradient = gradient.clone();
    dense_parts(gradient).back().masked_fill_(found_inf.squeeze().ne(0), 0);
  }
  parameter.add_(gradient, -rate);
}

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<ReplicaState> replica, const Groups& groups,
                               std::optional<bool> shard, const Call& call)
    : replica_(std::move(replica)),
      group_(replica_->group),
      parameters_(replica_->model.parameters()),
      master_weights_(groups.at(0).rule.master_weights),
      moments_(group_, parameters_, master_weights_),
      replica_steps_seen_(replica_->steps == 0 ? 0 : -1) {
  replica_->require_between_steps("making an optimizer", call);
  replica_->sync_model(call);
  std::vector<int> assigned = assign(groups, call);
  std::string obstacle = missing_parameter(assigned);
  if (obstacle.empty()) obstacle = overlap();
  if (shard.value_or(false) && !obstacle.empty()) {
    throw Error(concat("the optimizer at ", call.place(), " cannot be sharded: ", obstacle));
  }
  const bool elastic = group_.state().is_elastic();
  if (shard.value_or(false) && elastic) {
    throw Error(concat("the optimizer at ", call.place(),
                       " cannot be sharded in a job with --min-ranks, where its state must outlive "
                       "any rank: leave sharding at auto"));
  }
  // Where peers can be read, sharding is faster and `.grad` stays usable. On a device it is faster
  // if the weights can move into one block, which a captured graph prevents.
  const bool suits =
      group_.size() > 1 &&
      (group_.device().is_cpu()
           ? !replica_->reducer.exchange().block().peers().empty()
           : !group_.any(group_.state().stream_sync().has_graphs(), call.as("captured graphs")));
  sharded_ = shard.value_or(suits && obstacle.empty() && !elastic);
  group_.barrier(call.as(sharded_ ? "make a sharded optimizer" : "make an optimizer"));
  ask_for_dense(groups, assigned);
  replica_->update.optimizer() = {this, sharded_, std::move(assigned)};
  std::vector<int> need_buckets = made_dense_;
  std::erase_if(need_buckets,
                [&](int index) { return !replica_->reducer.order().layout()->leaves_out(index); });
  replica_->reducer.order().include(need_buckets);
  replica_->reducer.rebuild(sharded_, call, /*place_weights=*/true);
}

OptimizerState::~OptimizerState() {
  for (const int index : made_dense_) replica_->reducer.make_dense(index, false);
  if (replica_->update.optimizer().identity == this) replica_->update.optimizer() = {};
}

std::vector<int> OptimizerState::assign(const Groups& groups, const Call& call) {
  std::vector<int> assigned(parameters_.count(), -1);
  for (int group = 0; group < std::ssize(groups); ++group) {
    check_rule(groups[group].rule);
    if (groups[group].rule.master_weights != master_weights_) {
      throw Error(concat("the optimizer at ", call.place(),
                         " must have the same master_weights in all groups, and keep it"));
    }
    for (const at::Tensor& parameter : *groups[group].parameters) {
      const std::optional<int> index = parameters_.find(parameter);
      if (!index && accepted_.contains(parameter.unsafeGetTensorImpl())) continue;
      if (!index) {
        throw Error(concat("the optimizer at ", call.place(), " has a tensor of shape ",
                           parameter.sizes(),
                           " that is no parameter of its replica: put all that "
                           "it trains into the replica's module"));
      }
      accepted_.insert(parameter.unsafeGetTensorImpl());
      if (const int before = std::exchange(assigned[*index], group);
          before >= 0 && before != group) {
        throw Error(concat("the optimizer at ", call.place(), " has ", parameters_.name(*index),
                           " in two groups"));
      }
    }
  }
  return assigned;
}

std::string OptimizerState::missing_parameter(const std::vector<int>& assigned) const {
  for (int index = 0; index < parameters_.count(); ++index) {
    if (assigned[index] < 0 && parameters_.tensor(index).requires_grad()) {
      return "it lacks the trainable parameter " + parameters_.name(index);
    }
  }
  return "";
}

std::string OptimizerState::overlap() const {
  std::multimap<const std::byte*, int> by_address;
  for (int index = 0; index < parameters_.count(); ++index) {
    const at::Tensor& parameter = parameters_.tensor(index);
    if (parameter.numel() == 0) continue;
    by_address.emplace(static_cast<const std::byte*>(parameter.const_data_ptr()), index);
  }
  const std::byte* end = nullptr;
  for (const auto& [address, index] : by_address) {
    if (address < end) return parameters_.name(index) + " shares memory with another parameter";
    end = address + parameters_.tensor(index).nbytes();
  }
  return "";
}

void OptimizerState::ask_for_dense(const Groups& groups, const std::vector<int>& assigned) {
  made_dense_.clear();
  for (int index = 0; index < parameters_.count(); ++index) {
    if (assigned[index] < 0) continue;
    const bool has_master = master_weights_ && parameters_.tensor(index).itemsize() == 2;
    const bool dense = has_master || !takes_sparse_gradients(groups[assigned[index]].rule);
    replica_->reducer.make_dense(index, dense);
    if (dense) made_dense_.push_back(index);
  }
}

void OptimizerState::require_current(const Call& call) const {
  const Update::Optimizer& latest = replica_->update.optimizer();
  if (latest.identity == this || (!sharded_ && !replica_->reducer.exchange().sharded())) return;
  throw Error(concat("the optimizer at ", call.place(),
                     " was replaced by a later one of the same replica: to use both, turn their "
                     "sharding off"));
}

// Ranks that differ in these would each update their slice in another way, and all end up with the
// same patchwork.
Update::Settings OptimizerState::settings_of(const Groups& groups, const std::vector<int>& assigned,
                                             const Call& call) const {
  if (!sharded_) return {};
  std::uint64_t digest = loaded_.value_or(0);
  for (const int group : assigned) digest = mix(digest, group);
  for (const RuledParameters& group : groups) {
    for (const auto& [name, value] : options_of(group.rule)) {
      digest = mix(digest, std::bit_cast<std::uint64_t>(value));
    }
  }
  return {digest, [this, &groups, &assigned, &call] {
            Dict values{{"the number of groups", groups.size()}};
            for (std::size_t group = 0; group < groups.size(); ++group) {
              for (const auto& [name, value] : options_of(groups[group].rule)) {
                values.emplace_back(groups.size() == 1 ? name : concat(name, " in group ", group),
                                    value);
              }
            }
            for (int index = 0; index < parameters_.count(); ++index) {
              values.emplace_back("the group of " + parameters_.name(index), assigned[index]);
            }
            SharedSettings settings;
            settings.declare("the optimizer", std::move(values),
                             "Give it the same settings on all ranks, and let a schedule such as "
                             "ReduceLROnPlateau see a figure of all ranks, not a local one.");
            settings.declare("the sharded optimizer",
                             {{"the loaded state", loaded_ ? concat(std::hex, *loaded_) : "none"}},
                             "Call its load_state_dict() on all ranks, with the same state.");
            settings.check(group_, call);
          }};
}

void OptimizerState::step(const Groups& groups, const Call& call) {
  const Span span(group_, "optimizer");
  const at::NoGradGuard no_grad;
  require_current(call);
  const std::vector<int> assigned = assign(groups, call);
  if (replica_->update.optimizer().identity == this) replica_->update.optimizer().groups = assigned;
  ask_for_dense(groups, assigned);
  const bool after_step = std::exchange(replica_steps_seen_, replica_->steps) != replica_->steps;
  const auto [present, weights_were_written] =
      replica_->update.begin(settings_of(groups, assigned, call), after_step, call);
  if (const std::string obstacle = weights_were_written ? overlap() : ""; !obstacle.empty()) {
    throw Error(concat("the optimizer at ", call.place(), " cannot stay sharded: ", obstacle,
                       ". Turn its sharding off"));
  }
  auto [updated, standalone] = replica_->reducer.gradients().split(present);
  const auto is_anothers = [&](int index) { return assigned[index] < 0; };
  const bool leaves_some = std::erase_if(updated, is_anothers) > 0;
  std::erase_if(standalone, is_anothers);

  Exchange& exchange = replica_->reducer.exchange();
  if (leaves_some && exchange.kernels().stores_quotient()) exchange.divide();
  consolidated_.reset();
  moments_.follow(exchange, call);
  exchange.before_update(parameters_, updated, call);
  const Call sharing = call.as("new weights");
  update(groups, assigned, updated, sharing);
  exchange.after_update(parameters_, updated, sharing);
  // Sharing the new weights may overwrite a whole bucket, so these come after it.
  const at::Tensor found_inf = standalone.empty() ? at::Tensor() : replica_->update.found_inf();
  for (const int index : standalone) {
    descend(parameters_.tensor(index), groups[assigned[index]].rule.lr, found_inf);
  }
  replica_->update.end();
}

void OptimizerState::update(const Groups& groups, const std::vector<int>& assigned,
                            const std::vector<int>& updated, const Call& sharing) {
  Exchange& exchange = replica_->reducer.exchange();
  const UpdatePass pass{exchange.partials(), exchange.weight_copies(), exchange.divisor(),
                        replica_->update.found_inf()};
  std::vector<std::vector<FlatState*>> states(groups.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const UpdateRule& rule = groups[group].rule;
    for (const char* name : moment_names(rule))
      states[group].push_back(&moments_.kind(name, exchange, sharing));
    // Such a momentum starts as the first gradient, so the host must know which step that is.
    const auto starts = [&](int index) {
      return assigned[index] == static_cast<int>(group) && !states[group][0]->has(index);
    };
    if (pass.found_inf.defined() && rule.dampening != 0 && rule.beta1 != 0 &&
        std::ranges::any_of(updated, starts) && pass.found_inf.item<bool>()) {
      return;
    }
  }
  FlatState* const masters =
      master_weights_ ? &moments_.kind(Moments::kMaster, exchange, sharing) : nullptr;
  moments_.count_step(updated, pass.found_inf);
  std::map<int, std::vector<int>> stages;
  for (const int index : updated) {
    stages[exchange.update_stage(exchange.layout().bucket_of(index))].push_back(index);
  }
  for (const auto& [stage, indices] : stages) {
    std::map<std::tuple<int, at::ScalarType, bool>, UpdateBatch> batches;
    for (const int index : indices) {
      const std::vector<FlatState*>& own = states[assigned[index]];
      const bool first = !own.empty() && !own[0]->has(index);
      Run run{.gradient = exchange.gradient(index),
              .weight = exchange.weight(index),
              .steps = moments_.steps(index)};
      for (std::size_t kind = 0; kind < own.size(); ++kind)
        run.moments.at(kind) = own[kind]->of(index);
      if (masters != nullptr && run.weight.itemsize() == 2) run.master = masters->of(index);
      if (run.weight.numel() == 0) continue;
      UpdateBatch& batch = batches[{assigned[index], run.weight.scalar_type(), first}];
      batch.rule = groups[assigned[index]].rule;
      batch.first = first || own.empty();
      batch.runs.push_back(std::move(run));
    }
    for (const auto& [key, batch] : batches) exchange.kernels().update(batch, pass);
    exchange.after_stage(stage, sharing);
  }
}

StateDict OptimizerState::state_dict() {
  const Call call = Call();
  require_current(call);
  replica_->scaler.catch_up();
  moments_.follow(replica_->reducer.exchange(), call);
  return moments_.state_dict(replica_->reducer.exchange());
}

void OptimizerState::load_state_dict(const StateSource& source, Scope scope) {
  if (scope == Scope::Rollback) {
    replica_steps_seen_ = -1;  // The replica's count goes back.
    return;
  }
  require_current({});
  if (scope == Scope::Checkpoint) replica_->sync_model({});
  replica_->lay_out(moments_.saved_parameters(source), {});
  consolidated_.reset();
  loaded_.reset();
  moments_.load(replica_->reducer.exchange(), source);
}

WholeState OptimizerState::read_whole(const Call& call) const {
  if (consolidated_) return copy_of(*consolidated_);
  if (!moments_.is_readable()) {
    throw Error(concat("at ", call.place(), ", rank ", group_.state().global_rank(group_.rank()),
                       " has only its slice of the sharded optimizer's state: call "
                       "optimizer.consolidate_state_dict(to=",
                       group_.rank(),
                       ") on all ranks first, or track the optimizer in allstep.Checkpoints"));
  }
  WholeState state = moments_.read(/*want=*/true, call);
  group_.state().throw_if_failed();
  return state;
}

void OptimizerState::consolidate(bool want, const Call& call) {
  if (moments_.is_readable()) return;
  WholeState state = moments_.read(want, call);
  group_.state().throw_if_failed();
  if (want) consolidated_ = std::move(state);
}

void OptimizerState::load_whole(WholeState state, const Call& call) {
  std::uint64_t digest = 0;
  for (const ParameterState& own : state) {
    digest = mix(digest, own.steps);
    for (const auto& [kind, whole] : own.kinds) {
      if (whole.sizes() != own.parameter.sizes()) {
        const std::optional<int> index = parameters_.find(own.parameter);
        throw Error(concat("at ", call.place(), ", the loaded ", kind, " of ",
                           index ? parameters_.name(*index) : "a parameter", " has shape ",
                           whole.sizes(), ", not ", own.parameter.sizes()));
      }
      if (sharded_) digest = mix(digest, fingerprint(whole));
    }
  }
  loaded_ = state.empty() ? std::nullopt : std::optional(digest);
  consolidated_.reset();
  moments_.replace(std::move(state));
}

}  // namespace allstep::detail
