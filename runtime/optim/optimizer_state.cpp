#include "runtime/optim/optimizer_state.h"

#include <ATen/ops/zeros.h>
#include <allstep/trace.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/checkpoint/model_state.h"
#include "runtime/group/tensor_buffer.h"

namespace allstep::detail {
namespace {

/// A dense tensor's elements in memory order, out of autograd's sight.
at::Tensor elements_of(const at::Tensor& tensor, Slice slice) {
  return tensor.variable_data().as_strided({slice.count}, {1},
                                           tensor.storage_offset() + slice.begin);
}

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<ReplicaState> replica, const Groups& groups,
                               std::optional<bool> shard, const Call& call)
    : replica_(std::move(replica)),
      gradients_(replica_->gradients()),
      group_(replica_->group()),
      entries_(gradients_.count()),
      replica_steps_seen_(-1) {
  replica_->require_between_steps("making an optimizer", call);
  for (int index = 0; index < gradients_.count(); ++index) {
    indices_[gradients_.parameter(index).unsafeGetTensorImpl()] = index;
  }
  const std::string reason = obstacle(assign(groups, call));
  if (shard.value_or(false) && !reason.empty()) {
    throw Error(concat("the optimizer at ", call.place(), " cannot be sharded: ", reason));
  }
  sharded_ = shard.value_or(group_.backend() == "shm" && reason.empty());
  group_.barrier(call.as(sharded_ ? "make a sharded optimizer" : "make an optimizer"));
  if (sharded_) follow_layout(call);
  gradients_.shard_for(sharded_ ? this : nullptr);
  if (replica_->steps() == 0) replica_steps_seen_ = 0;
}

OptimizerState::~OptimizerState() {
  if (gradients_.owner() == this) gradients_.shard_for(nullptr);
}

std::vector<int> OptimizerState::assign(const Groups& groups, const Call& call) const {
  std::vector<int> assigned(gradients_.count(), -1);
  for (int group = 0; group < std::ssize(groups); ++group) {
    check_rule(groups[group].rule);
    for (const at::Tensor& parameter : *groups[group].parameters) {
      const auto found = indices_.find(parameter.unsafeGetTensorImpl());
      if (found == indices_.end()) {
        throw Error(concat("the optimizer at ", call.place(), " has a tensor of shape ",
                           parameter.sizes(), " that is no parameter of its replica"));
      }
      if (const int before = std::exchange(assigned[found->second], group);
          before >= 0 && before != group) {
        throw Error(concat("the optimizer at ", call.place(), " has ",
                           gradients_.name(found->second), " in two groups"));
      }
    }
  }
  return assigned;
}

std::string OptimizerState::obstacle(const std::vector<int>& assigned) const {
  std::map<const std::byte*, int> by_address;
  for (int index = 0; index < gradients_.count(); ++index) {
    const at::Tensor& parameter = gradients_.parameter(index);
    if (assigned[index] < 0 && parameter.requires_grad()) {
      return "it lacks the trainable parameter " + gradients_.name(index);
    }
    if (parameter.numel() == 0) continue;
    const auto* address = static_cast<const std::byte*>(parameter.const_data_ptr());
    if (!by_address.emplace(address, index).second) {
      return gradients_.name(index) + " shares memory with another parameter";
    }
  }
  const std::byte* end = nullptr;
  for (const auto& [address, index] : by_address) {
    if (address < end) return gradients_.name(index) + " shares memory with another parameter";
    end = address + gradients_.parameter(index).nbytes();
  }
  return "";
}

Slice OptimizerState::slice_of(int index) const {
  const Slice whole{0, gradients_.parameter(index).numel()};
  return sharded_ && gradients_.layout().has(index) ? gradients_.own_slice(index) : whole;
}

void OptimizerState::follow_layout(const Call& call) {
  if (weights_ && weights_->laid_out_like(gradients_.block())) return;
  const std::shared_ptr<const Layout> before = weights_ ? weights_->shared_layout() : nullptr;
  weights_.emplace(group_.state(), gradients_.block().shared_layout(), call);
  for (int index = 0; index < gradients_.count(); ++index) {
    if (!gradients_.layout().has(index)) continue;
    keep_in_place(index);
    Entry& entry = entries_[index];
    const Slice wanted = slice_of(index);
    for (auto& [name, moment] : entry.moments) {
      if (before->has(index)) {
        const at::Tensor whole = moment.new_zeros({gradients_.parameter(index).numel()});
        whole.narrow(0, entry.slice.begin, entry.slice.count).copy_(moment);
        group_.all_reduce(whole, ReduceOp::Sum, call.as("optimizer state"));
        moment = whole;
      }
      moment = moment.narrow(0, wanted.begin, wanted.count).clone();
    }
    entry.slice = wanted;
  }
}

/// Puts a parameter where, and in the memory order in which, the update expects it. Users may have
/// pointed it elsewhere.
void OptimizerState::keep_in_place(int index) const {
  const at::Tensor& parameter = gradients_.parameter(index);
  const Shape& shape = gradients_.layout().shape(index);
  if (parameter.strides() == shape.strides &&
      (!sharded_ || parameter.const_data_ptr() == weights_->address(index))) {
    return;
  }
  const at::Tensor place =
      sharded_ ? weights_->tensor(index) : parameter.new_empty_strided(shape.sizes, shape.strides);
  parameter.set_data(place.copy_(parameter.detach()));
}

/// Counts a step of the parameter, and returns this rank's slice of its moments.
std::array<at::Tensor, 2> OptimizerState::advance(int index, const UpdateRule& rule) {
  Entry& entry = entries_[index];
  entry.slice = slice_of(index);
  std::array<at::Tensor, 2> moments;
  std::size_t count = 0;
  for (const char* name : moment_names(rule)) {
    auto found = entry.moments.find(name);
    if (found == entry.moments.end()) {
      const auto options = gradients_.parameter(index).options();
      found = entry.moments.emplace(name, at::zeros({entry.slice.count}, options)).first;
      entry.steps = 0;
    }
    moments.at(count++) = found->second;
  }
  ++entry.steps;
  gradients_.parameter(index).unsafeGetTensorImpl()->bump_version();
  return moments;
}

void OptimizerState::update_natively(int index, const UpdateRule& rule) {
  const auto [first, second] = advance(index, rule);
  const auto [begin, count] = entries_[index].slice;
  if (count == 0) return;
  const at::Tensor& parameter = gradients_.parameter(index);
  sources_.assign(1, gradients_.block().address(index, begin));
  if (gradients_.form() == Gradients::Form::Addend) {
    gradients_.block().addresses(index, begin, sources_);
  }
  if (sharded_ && weights_->shared()) {
    weights_->addresses(index, begin, targets_);
    std::swap(targets_[0], targets_[group_.rank()]);
  } else {
    targets_.assign(1,
                    static_cast<std::byte*>(parameter.data_ptr()) + begin * parameter.itemsize());
  }
  Update update = update_at(rule, entries_[index].steps, gradients_.pending_scale());
  update.to_peers = replacing(gradients_.layout().bytes());
  apply_update(*precision_of(parameter.scalar_type()), update, sources_, targets_,
               first.defined() ? first.data_ptr() : nullptr,
               second.defined() ? second.data_ptr() : nullptr, count);
}

void OptimizerState::step(const Groups& groups, const Call& call) {
  const Span span(group_, "optimizer");
  replica_->require_between_steps("the optimizer's step()", call);
  if (gradients_.owner() != (sharded_ ? this : nullptr)) {
    throw Error(concat("the optimizer at ", call.place(),
                       " was replaced by a later one of the same ",
                       "replica: to use both, turn their sharding off"));
  }
  const std::vector<int> assigned = assign(groups, call);
  const bool stepped = std::exchange(replica_steps_seen_, replica_->steps()) != replica_->steps();
  std::vector<int> indices = gradients_.present(/*must_be_ours=*/!stepped, call);
  std::erase_if(indices, [&](int index) { return assigned[index] < 0; });
  if (sharded_) follow_layout(call);
  for (const int index : indices) keep_in_place(index);

  // Peers are about to write this rank's weights, so it must have finished reading them.
  const bool writes_to_peers = sharded_ && gradients_.native() && weights_->shared();
  if (writes_to_peers) group_.barrier(call.as("optimizer step"));

  std::map<std::tuple<int, at::ScalarType, std::int64_t>, UpdateBatch> batches;
  for (const int index : indices) {
    const UpdateRule& rule = groups[assigned[index]].rule;
    if (gradients_.native()) {
      update_natively(index, rule);
      continue;
    }
    const std::array<at::Tensor, 2> moments = advance(index, rule);
    const Entry& entry = entries_[index];
    if (entry.slice.count == 0) continue;
    const at::Tensor& parameter = gradients_.parameter(index);
    UpdateBatch& batch = batches[{assigned[index], parameter.scalar_type(), entry.steps}];
    batch.weights.push_back(elements_of(parameter, entry.slice));
    batch.gradients.push_back(gradients_.block().elements(index, entry.slice));
    for (const int kind : {0, 1}) {
      if (moments.at(kind).defined()) batch.moments.at(kind).push_back(moments.at(kind));
    }
  }
  for (const auto& [key, batch] : batches) {
    update_with_aten(groups[std::get<0>(key)].rule, std::get<2>(key), batch);
  }

  if (!sharded_) return;
  writes_to_peers ? group_.barrier(call.as("new weights")) : share_weights(call.as("new weights"));
  gradients_.discard();
}

void OptimizerState::share_weights(const Call& call) {
  GroupState& group = group_.state();
  std::vector<WorkPtr> works;
  works.reserve(weights_->layout().buckets().size());
  for (int bucket = 0; bucket < std::ssize(weights_->layout().buckets()); ++bucket) {
    works.push_back(group.tensors().all_gather(
        buffer_of(weights_->bucket(bucket), {group.ordering().current_stream()}), call));
  }
  for (const WorkPtr& work : works) group.join(work);
}

std::size_t OptimizerState::bytes() const {
  std::size_t total = 0;
  for (const Entry& entry : entries_) {
    for (const auto& [name, moment] : entry.moments) total += moment.nbytes();
  }
  return total;
}

void OptimizerState::save(StateWriter& writer) const {
  Dict steps;
  for (int index = 0; index < gradients_.count(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.steps > 0) steps.emplace_back(gradients_.name(index), entry.steps);
    for (const auto& [kind, moment] : entry.moments) {
      const std::string name = gradients_.name(index) + "/" + kind;
      const Shape& shape = gradients_.layout().shape(index);
      if (sharded_ && weights_->layout().has(index)) {
        writer.shard(name, weights_->tensor(index), entry.slice.begin, moment);
      } else {
        writer.tensor(name, moment.as_strided(shape.sizes, shape.strides));
      }
    }
  }
  writer.value("steps", std::move(steps));
}

void OptimizerState::load(const StateReader& reader) {
  entries_.assign(gradients_.count(), {});
  if (sharded_) follow_layout({});
  std::unordered_map<std::string, int> indices;
  for (int index = 0; index < gradients_.count(); ++index)
    indices[uncompiled_name(gradients_.name(index))] = index;
  const auto index_of = [&](const std::string& name) {
    const auto found = indices.find(uncompiled_name(name));
    if (found == indices.end()) throw Error("the model lacks the saved optimizer's " + name);
    return found->second;
  };

  const Value steps = reader.value("steps");
  for (const auto& [name, count] : steps.as<Dict>()) {
    entries_[index_of(name)].steps = count.as<std::int64_t>();
  }
  for (const std::string& name : reader.tensor_names()) {
    const std::size_t slash = name.rfind('/');
    const int index = index_of(name.substr(0, slash));
    const Shape& shape = gradients_.layout().shape(index);
    const at::Tensor saved = reader.tensor(name);
    if (saved.sizes() != shape.sizes) {
      throw Error(concat("the saved optimizer's ", name, " has shape ", saved.sizes(), ", not ",
                         at::IntArrayRef(shape.sizes)));
    }
    Entry& entry = entries_[index];
    entry.slice = slice_of(index);
    const at::Tensor ordered =
        saved.strides() == shape.strides
            ? saved
            : saved.new_empty_strided(shape.sizes, shape.strides).copy_(saved);
    entry.moments[name.substr(slash + 1)] =
        elements_of(ordered, entry.slice)
            .to(group_.device(), shape.type, /*non_blocking=*/false, /*copy=*/true);
  }
}

}  // namespace allstep::detail
