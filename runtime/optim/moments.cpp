#include "runtime/optim/moments.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/zeros.h>

#include "common/text.h"
#include "runtime/checkpoint/model_state.h"

namespace allstep::detail {
namespace {

std::unordered_map<std::string, int> by_saved_name(const Parameters& parameters) {
  std::unordered_map<std::string, int> indices;
  for (const auto& [name, index] : parameters.by_name()) indices[uncompiled_name(name)] = index;
  return indices;
}

int index_of(const std::unordered_map<std::string, int>& indices, const std::string& name) {
  const auto found = indices.find(uncompiled_name(name));
  if (found == indices.end()) throw Error("the model lacks the saved optimizer's " + name);
  return found->second;
}

}  // namespace

Moments::Moments(const Group& group, const Parameters& parameters, bool master_weights)
    : group_(group), parameters_(parameters), master_weights_(master_weights) {}

void Moments::follow_parameters() {
  if (std::ssize(steps_) != parameters_.count() || !all_steps_.defined()) {
    const at::Tensor all =
        at::zeros({parameters_.count()}, at::dtype(at::kFloat).device(group_.device()));
    if (all_steps_.defined()) all.narrow(0, 0, all_steps_.numel()).copy_(all_steps_);
    all_steps_ = all;
    steps_ = all.unbind();
  }
  for (int index = 0; index < std::ssize(owners_); ++index) {
    if (owners_[index].is_same(parameters_.tensor(index))) continue;
    for (auto& [name, state] : kinds_) state.forget(index);
    steps_[index].zero_();
    owners_[index] = parameters_.tensor(index);
  }
  if (std::ssize(owners_) != parameters_.count()) owners_ = parameters_.tensors();
}

void Moments::follow(const Exchange& exchange, const Call& call) {
  follow_parameters();
  for (auto& [name, state] : kinds_) {
    if (state.suits(exchange)) continue;
    FlatState moved(exchange, group_.rank(), group_.size(), master_weights_);
    moved.take_from(std::move(state), group_, call);
    state = std::move(moved);
  }
}

FlatState& Moments::kind(std::string_view name, const Exchange& exchange) {
  if (const auto found = kinds_.find(name); found != kinds_.end()) return found->second;
  return kinds_
      .try_emplace(std::string(name), exchange, group_.rank(), group_.size(), master_weights_)
      .first->second;
}

void Moments::count_step(const std::vector<int>& parameters, const at::Tensor& gate) {
  if (parameters.empty()) return;
  if (all_steps_.is_cpu()) {
    auto* counts = all_steps_.data_ptr<float>();
    for (const int index : parameters) ++counts[index];
    return;
  }
  std::vector<at::Tensor> counts;
  if (parameters.size() == steps_.size()) {
    counts.push_back(all_steps_);
  } else {
    for (const int index : parameters) counts.push_back(steps_[index]);
  }
  at::_foreach_add_(counts, 1);
  if (gate.defined()) at::_foreach_add_(counts, gate.squeeze(), -1);
}

std::size_t Moments::bytes() const {
  std::size_t total = 0;
  for (const auto& [name, state] : kinds_) total += state.bytes();
  return total;
}

void Moments::save(const Exchange& exchange, StateWriter& writer) {
  const at::Tensor counts = all_steps_.cpu();
  Dict steps;
  for (int index = 0; index < parameters_.count(); ++index) {
    const auto count = static_cast<std::int64_t>(counts.const_data_ptr<float>()[index]);
    if (count > 0) steps.emplace_back(parameters_.name(index), count);
    for (auto& [kind, state] : kinds_) {
      if (!state.has(index) || count == 0) continue;
      const std::string name = parameters_.name(index) + "/" + kind;
      const at::Tensor& whole = exchange.block().view(index);
      if (exchange.sharded()) {
        writer.shard(name, whole, exchange.slice(index).begin, state.of(index));
      } else {
        writer.tensor(name, state.of(index).as_strided(whole.sizes(), whole.strides()));
      }
    }
  }
  writer.value("steps", std::move(steps));
}

std::vector<int> Moments::saved_parameters(const StateReader& reader) const {
  const auto indices = by_saved_name(parameters_);
  std::vector<int> saved;
  for (const std::string& name : reader.tensor_names()) {
    saved.push_back(index_of(indices, name.substr(0, name.rfind('/'))));
  }
  return saved;
}

void Moments::load(const Exchange& exchange, const StateReader& reader) {
  kinds_.clear();
  follow_parameters();
  const auto indices = by_saved_name(parameters_);
  const at::Tensor counts = at::zeros({parameters_.count()}, at::kFloat);
  const Value steps = reader.value("steps");
  for (const auto& [name, count] : steps.as<Dict>()) {
    counts.data_ptr<float>()[index_of(indices, name)] =
        static_cast<float>(count.as<std::int64_t>());
  }
  all_steps_.copy_(counts);

  for (const std::string& name : reader.tensor_names()) {
    const std::size_t slash = name.rfind('/');
    const int index = index_of(indices, name.substr(0, slash));
    const at::Tensor& parameter = parameters_.tensor(index);
    const at::Tensor saved = reader.tensor(name);
    if (saved.sizes() != parameter.sizes()) {
      throw Error(concat("the saved optimizer's ", name, " has shape ", saved.sizes(), ", not ",
                         parameter.sizes()));
    }
    const std::string what = name.substr(slash + 1);
    if (what != kMaster || master_weights_) kind(what, exchange).assign(index, saved);
  }
}

}  // namespace allstep::detail
