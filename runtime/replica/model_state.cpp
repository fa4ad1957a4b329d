#include "runtime/replica/model_state.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <allstep/gather.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "common/text.h"
#include "runtime/base/fingerprint.h"
#include "runtime/base/tensor_parts.h"

namespace allstep::detail {
namespace {

std::string without_part(std::string name, std::string_view part) {
  for (std::size_t at = 0; (at = name.find(part, at)) != std::string::npos;) {
    if (at == 0 || name[at - 1] == '.') {
      name.erase(at, part.size());
    } else {
      ++at;
    }
  }
  return name;
}

/// The wrapper for activation checkpointing shows in named_parameters(), but not in state_dict().
std::string state_dict_name(std::string name) {
  return without_part(std::move(name), "_checkpoint_wrapped_module.");
}

/// Collective.
std::set<std::string> differing_buffers(const Group& group, const NamedTensors& buffers) {
  if (group.size() == 1) return {};
  Dict mine;
  for (const auto& [name, buffer] : buffers) mine.emplace_back(name, fingerprint(buffer));
  std::map<std::string, std::vector<std::int64_t>> prints;
  for (const Value& of_rank : gather_each(group, mine, "buffers to save")) {
    for (const auto& [name, print] : of_rank.as<Dict>()) {
      prints[name].push_back(print.as<std::int64_t>());
    }
  }
  std::set<std::string> names;
  for (const auto& [name, all] : prints) {
    if (std::ranges::count(all, all[0]) != group.size()) names.insert(name);
  }
  return names;
}

std::set<std::string> listed_names(const StateSource& source, const std::string& field) {
  std::set<std::string> names;
  if (!source.has(field)) return names;
  const Value list = source.get(field);
  for (const Value& name : list.as<List>()) names.insert(uncompiled_name(name.as<std::string>()));
  return names;
}

/// The parameters that the checkpoint is to supply. Throws unless the others are as they were.
/// A sharded one is given as a tensor without values.
NamedTensors without_left_out(const Model& model, const StateSource& source) {
  NamedTensors parameters = model.parameters;
  for (const ParameterShard& shard : shards_of(model)) {
    parameters.emplace_back(shard.name,
                            at::empty(shard.place.sizes, shard.local.options().device(at::kMeta)));
  }
  if (!source.has("frozen")) return parameters;
  const Value frozen = source.get("frozen");
  LeftOut unseen;
  for (const auto& [name, print] : frozen.as<Dict>())
    unseen[uncompiled_name(name)] = print.as<std::string>();
  NamedTensors wanted;
  for (const auto& [name, tensor] : parameters) {
    const auto entry = unseen.extract(uncompiled_name(name));
    if (!entry) {
      wanted.emplace_back(name, tensor);
    } else if (entry.mapped() !=
               weight_fingerprint(tensor.is_meta() ? model.sharded->whole(name) : tensor)) {
      throw Error(concat("the checkpoint has only trainable parameters, and the frozen ", name,
                         " is not what they were trained with: load the same base weights first"));
    }
  }
  if (!unseen.empty()) throw Error("the model lacks the checkpoint's " + unseen.begin()->first);
  return wanted;
}

bool same_form(const at::Tensor& one, const at::Tensor& other) {
  return one.sizes() == other.sizes() && one.scalar_type() == other.scalar_type();
}

void assign_sparse(const at::Tensor& target, const at::Tensor& saved) {
  if (target.is_sparse()) {
    target.copy_(saved.to(target.device()));
    return;
  }
  const bool blocked = target.layout() == at::kSparseBsr || target.layout() == at::kSparseBsc;
  const std::vector<std::int64_t> block = target.values().sizes().slice(1, blocked ? 2 : 0).vec();
  const at::Tensor converted = saved.to_sparse(
      target.layout(), blocked ? at::OptionalIntArrayRef(block) : at::OptionalIntArrayRef());
  target.resize_as_sparse_(converted.to(target.device()));
  const std::vector<at::Tensor> parts = dense_parts(converted);
  for (std::size_t index = 0; const at::Tensor& part : dense_parts(target)) {
    part.copy_(parts[index++]);
  }
}

/// Each rank reads only what it keeps, so the ranks send each other nothing.
void load_sharded(const Model& model, const std::map<std::string, at::Tensor>& targets,
                  const StateSource& source) {
  std::map<std::string, ParameterShard> shards;
  for (ParameterShard& shard : shards_of(model))
    shards[uncompiled_name(shard.name)] = std::move(shard);
  for (const std::string& name : source.tensor_names()) {
    const auto target = targets.find(uncompiled_name(name));
    if (target == targets.end()) continue;
    if (!target->second.is_meta()) {
      assign_tensor(target->second, source.tensor(name));
      continue;
    }
    const ParameterShard& shard = shards.at(target->first);
    const at::Tensor elements =
        source.slice(name, shard.place.strides, shard.place.begin, shard.local.numel());
    assign_tensor(shard.local, elements.view(shard.local.sizes()));
  }
}

}  // namespace

std::vector<ParameterShard> shards_of(const Model& model) {
  return model.sharded ? model.sharded->shards() : std::vector<ParameterShard>();
}

void assign_tensor(const at::Tensor& target, const at::Tensor& saved) {
  const c10::InferenceMode as_it_was_made(target.is_inference());
  const at::NoGradGuard no_grad;
  if (target.layout() != at::kStrided) return assign_sparse(target, saved);
  if (same_form(target, saved)) {
    const std::vector<std::int64_t> dims = repeated_dims(target);
    const at::Tensor source = first_along(as_plain(saved), dims);
    if (dims.empty() || source.expand_as(as_plain(saved)).equal(as_plain(saved))) {
      first_along(as_plain(target.detach()), dims).copy_(source);
      return;
    }
  }
  const at::Tensor copy = as_plain(saved).to(target.device(), as_plain(saved).scalar_type(),
                                             /*non_blocking=*/false, /*copy=*/true);
  target.set_data(from_plain(copy, saved.scalar_type()));
}

std::string uncompiled_name(std::string name) {
  return without_part(state_dict_name(std::move(name)), "_orig_mod.");
}

std::string weight_fingerprint(const at::Tensor& parameter) {
  return concat(std::hex, fingerprint(parameter));
}

StateDict model_state_dict(const Group& group, const Model& model, const NamedTensors& buffers,
                           Scope scope, const BufferShapes& first_shapes, const LeftOut& left_out) {
  const std::set<std::string> differing =
      scope == Scope::Checkpoint ? differing_buffers(group, buffers) : std::set<std::string>();
  StateDict state;
  Dict frozen;
  const auto add_parameter = [&](StateEntry entry) {
    if (const auto found = left_out.find(entry.key); found != left_out.end()) {
      frozen.emplace_back(uncompiled_name(entry.key), found->second);
    } else {
      state.tensors.push_back(std::move(entry));
    }
  };
  for (const auto& [name, tensor] : model.parameters) add_parameter({name, tensor});
  for (const ParameterShard& shard : shards_of(model)) {
    const at::Tensor elements =
        shard.is_replica ? shard.local.new_empty({0}) : shard.local.reshape(-1);
    add_parameter({shard.name, elements, Placement::Sharded, shard.place});
  }
  if (!frozen.empty()) state.fields.push_back({"frozen", std::move(frozen)});
  Dict own;
  List resized;
  for (const auto& [name, buffer] : buffers) {
    if (differing.contains(name)) {
      state.tensors.push_back({name, buffer, Placement::FirstRank});
      own.emplace_back(uncompiled_name(name), buffer);
    } else {
      state.tensors.push_back({name, buffer});
    }
    const auto first = first_shapes.find(name);
    if (first == first_shapes.end() || first->second != describe_buffer(buffer)) {
      resized.emplace_back(name);
    }
  }
  for (StateEntry& entry : state.tensors) entry.key = state_dict_name(std::move(entry.key));
  state.fields.push_back({"resized_buffers", std::move(resized)});
  if (differing.empty()) return state;
  state.fields.push_back({"own_buffers", List(differing.begin(), differing.end())});
  state.fields.push_back({"buffers", std::move(own), Placement::PerRank});
  return state;
}

void load_model(const Model& model, const NamedTensors& buffers, const StateSource& source) {
  std::map<std::string, at::Tensor> unused;
  for (const std::string& name : source.tensor_names()) {
    unused[uncompiled_name(name)] = source.outline(name);
  }
  std::map<std::string, at::Tensor> own_buffers;
  std::set<std::string> resizable = listed_names(source, "resized_buffers");
  // On another number of ranks all get rank 0's.
  if (const std::set<std::string> differing = listed_names(source, "own_buffers");
      !differing.empty()) {
    if (const std::optional<Value> own = source.own("buffers")) {
      for (const std::string& name : differing) unused.erase(name);
      for (const auto& [saved_name, buffer] : own->as<Dict>()) {
        const std::string name = uncompiled_name(saved_name);
        unused[name] = own_buffers[name] = buffer.as<at::Tensor>();
      }
    }
    resizable.insert(differing.begin(), differing.end());
  }

  std::map<std::string, at::Tensor> targets;
  const NamedTensors wanted = without_left_out(model, source);
  for (const NamedTensors* tensors : {&wanted, &buffers}) {
    for (const auto& [name, tensor] : *tensors) {
      const auto entry = unused.extract(uncompiled_name(name));
      if (!entry) throw Error(concat("the checkpoint's model has no ", name));
      const at::Tensor& saved = entry.mapped();
      // Observers and caches begin with a placeholder, which their first forward replaces.
      const bool placeholder =
          tensor.numel() == 0 || (tensor.numel() == 1 && tensor.dtype() == saved.dtype());
      const bool may_change =
          tensors == &buffers && (placeholder || resizable.contains(entry.key()));
      const bool dense = tensor.layout() == at::kStrided;
      if (dense != (saved.layout() == at::kStrided) || !(same_form(saved, tensor) || may_change)) {
        throw Error(concat(name, " is ", describe_buffer(saved), " in the checkpoint, but ",
                           describe_buffer(tensor), " in the model"));
      }
      targets[entry.key()] = tensor;
    }
  }
  if (!unused.empty()) {
    throw Error(concat("the model lacks the checkpoint's ", unused.begin()->first));
  }
  for (const auto& [name, saved] : own_buffers)
    assign_tensor(targets.extract(name).mapped(), saved);
  if (model.sharded) return load_sharded(model, targets, source);
  source.visit_tensors([&](const std::string& name, const at::Tensor& saved) {
    const auto target = targets.find(uncompiled_name(name));
    if (target != targets.end()) assign_tensor(target->second, saved);
  });
}

}  // namespace allstep::detail
