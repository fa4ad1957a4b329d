#include "runtime/optim/moments.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <set>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/replica/model_state.h"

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

at::Tensor copy_on_cpu(const at::Tensor& tensor) {
  return tensor.detach().to(at::kCPU, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace

WholeState copy_of(WholeState state) {
  for (ParameterState& own : state) {
    for (auto& [name, tensor] : own.kinds) tensor = copy_on_cpu(tensor);
  }
  return state;
}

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
    FlatState moved(group_, exchange, master_weights_, call);
    moved.take_from(std::move(state), group_, call);
    state = std::move(moved);
  }
  if (!aside_.empty()) place_what_is_aside(exchange, call);
}

void Moments::place_what_is_aside(const Exchange& exchange, const Call& call) {
  std::erase_if(aside_, [&](const ParameterState& own) {
    const std::optional<int> index = parameters_.find(own.parameter);
    if (!index || !exchange.layout().has(*index)) return false;
    for (const auto& [name, whole] : own.kinds) {
      if (whole.sizes() != exchange.layout().shape(*index).sizes) return true;
      kind(name, exchange, call).assign(*index, whole);
    }
    steps_[*index].fill_(own.steps);
    return true;
  });
}

FlatState& Moments::kind(std::string_view name, const Exchange& exchange, const Call& call) {
  if (const auto found = kinds_.find(name); found != kinds_.end()) return found->second;
  return kinds_.try_emplace(std::string(name), group_, exchange, master_weights_, call)
      .first->second;
}

void Moments::count_step(const std::vector<int>& parameters, const at::Tensor& found_inf) {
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
  if (found_inf.defined()) at::_foreach_add_(counts, found_inf.squeeze(), -1);
}

std::size_t Moments::bytes() const {
  std::size_t total = 0;
  for (const auto& [name, state] : kinds_) total += state.bytes();
  return total;
}

std::vector<at::Tensor> Moments::owners() const {
  std::vector<at::Tensor> parameters;
  for (int index = 0; index < std::ssize(owners_); ++index) {
    const auto has = [&](const auto& kind) { return kind.second.has(index); };
    if (std::ranges::any_of(kinds_, has)) parameters.push_back(owners_[index]);
  }
  for (const ParameterState& own : aside_) parameters.push_back(own.parameter);
  return parameters;
}

bool Moments::is_readable() const {
  return std::ranges::all_of(kinds_, [](const auto& kind) { return kind.second.is_readable(); });
}

WholeState Moments::read(bool want, const Call& call) const {
  WholeState all(want ? owners_.size() : 0);
  for (const auto& kind : kinds_) {
    const auto keep = [&](int index, const at::Tensor& whole) {
      if (want) all[index].kinds[kind.first] = copy_on_cpu(whole);
    };
    kind.second.read(group_, keep, call);
  }
  if (!want) return {};
  const at::Tensor counts = all.empty() ? at::Tensor() : all_steps_.cpu();
  for (std::size_t index = 0; index < all.size(); ++index) {
    all[index].parameter = owners_[index];
    all[index].steps = static_cast<std::int64_t>(counts.const_data_ptr<float>()[index]);
  }
  std::erase_if(all, [](const ParameterState& own) { return own.steps == 0 || own.kinds.empty(); });
  for (ParameterState& own : copy_of(aside_)) all.push_back(std::move(own));
  return all;
}

void Moments::replace(WholeState state) {
  for (ParameterState& own : state) {
    if (!master_weights_) own.kinds.erase(kMaster);
  }
  aside_ = copy_of(std::move(state));
  kinds_.clear();
  if (all_steps_.defined()) all_steps_.zero_();
}

StateDict Moments::state_dict(const Exchange& exchange) {
  StateDict saved;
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
        saved.tensors.push_back(
            {name,
             state.of(index),
             Placement::Sharded,
             {whole.sizes().vec(), whole.strides().vec(), exchange.slice(index).begin}});
      } else {
        saved.tensors.push_back({name, state.of(index).as_strided(whole.sizes(), whole.strides())});
      }
    }
  }
  for (const ParameterState& own : aside_) {
    const std::optional<int> index = parameters_.find(own.parameter);
    if (!index) continue;
    steps.emplace_back(parameters_.name(*index), own.steps);
    for (const auto& [kind, whole] : own.kinds) {
      saved.tensors.push_back({parameters_.name(*index) + "/" + kind, whole});
    }
  }
  saved.fields.push_back({"steps", std::move(steps)});
  return saved;
}

std::vector<int> Moments::saved_parameters(const StateSource& source) const {
  const auto indices = by_saved_name(parameters_);
  std::vector<int> saved;
  for (const std::string& name : source.tensor_names()) {
    saved.push_back(index_of(indices, name.substr(0, name.rfind('/'))));
  }
  return saved;
}

void Moments::load(const Exchange& exchange, const StateSource& source) {
  // Memory that the saved state will fill is kept. Allocating is collective, so not where a rank
  // that joins may have none to keep.
  std::set<std::string> saved_kinds;
  for (const std::string& name : source.tensor_names()) {
    saved_kinds.insert(name.substr(name.rfind('/') + 1));
  }
  std::erase_if(kinds_, [&](const auto& kind) {
    return group_.state().is_elastic() || !saved_kinds.contains(kind.first) ||
           !kind.second.suits(exchange);
  });
  for (auto& [name, state] : kinds_) {
    for (int index = 0; index < std::ssize(owners_); ++index) state.forget(index);
  }
  aside_.clear();
  follow_parameters();
  const auto indices = by_saved_name(parameters_);
  const at::Tensor counts = at::zeros({parameters_.count()}, at::kFloat);
  const Value steps = source.get("steps");
  for (const auto& [name, count] : steps.as<Dict>()) {
    counts.data_ptr<float>()[index_of(indices, name)] =
        static_cast<float>(count.as<std::int64_t>());
  }
  all_steps_.copy_(counts);

  // The state that a name goes to, if any, and the parameter.
  const auto place_of = [&](const std::string& name) {
    const std::size_t slash = name.rfind('/');
    const std::string what = name.substr(slash + 1);
    return std::pair(what != kMaster || master_weights_ ? &kind(what, exchange, {}) : nullptr,
                     index_of(indices, name.substr(0, slash)));
  };
  for (const std::string& name : source.tensor_names()) {
    const auto [state, index] = place_of(name);
    const at::Tensor& parameter = parameters_.tensor(index);
    if (const at::Tensor saved = source.outline(name); saved.sizes() != parameter.sizes()) {
      throw Error(concat("the saved optimizer's ", name, " has shape ", saved.sizes(), ", not ",
                         parameter.sizes()));
    }
    if (state == nullptr || !exchange.sharded()) continue;
    const Slice own = exchange.slice(index);
    state->of(index).copy_(
        source.slice(name, exchange.layout().shape(index).strides, own.begin, own.count));
  }
  if (exchange.sharded()) return;
  source.visit_tensors([&](const std::string& name, const at::Tensor& saved) {
    if (const auto [state, index] = place_of(name); state != nullptr) state->assign(index, saved);
  });
}

}  // namespace allstep::detail
