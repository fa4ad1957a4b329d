#include "trainer/tasks/weights.h"

#include <allstep/checkpoints.h>
#include <allstep/safetensors.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "trainer/data/bytes.h"
#include "trainer/data/weight_files.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// A tensor's name without the prefixes of DDP and torch.compile, and with today's words in place
/// of early BERT's.
std::string plain_name(std::string_view name) {
  for (const std::string_view prefix : {"module.", "_orig_mod.", "module."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return detail::replace_all(
      detail::replace_all(std::string(name), "LayerNorm.gamma", "LayerNorm.weight"),
      "LayerNorm.beta", "LayerNorm.bias");
}

/// Constants that some published files hold, and some models compute: masks and positions.
bool is_constant(const std::string& name) {
  const std::string dotted = "." + name;
  return std::ranges::any_of(std::array{".attn.bias", ".masked_bias", ".position_ids", ".inv_freq"},
                             [&](const char* ending) { return dotted.ends_with(ending); });
}

bool is_checkpoint(const Path& path) { return is_present(path / "manifest.json"); }

/// For each of the model's tensors, the one in `weights` that it is loaded from, if any.
///
/// transformers saves a base model without the prefix that it has under a head, such as "bert.".
/// So either side may lose one first word, if more names then match.
std::vector<const NamedTensors::value_type*> match_names(const NamedTensors& state,
                                                         const NamedTensors& weights) {
  using Matches = std::vector<const NamedTensors::value_type*>;
  std::map<std::string, const NamedTensors::value_type*> offered;
  std::set<std::string> prefixes;
  const auto add_prefix = [&](const std::string& name) {
    prefixes.insert(name.substr(0, name.find('.') + 1));
  };
  for (const auto& entry : weights) offered[entry.first] = &entry;
  for (const auto& entry : weights) {
    add_prefix(offered.emplace(plain_name(entry.first), &entry).first->first);
  }
  std::vector<std::string> wanted;
  wanted.reserve(state.size());
  for (const auto& [name, tensor] : state) {
    add_prefix(wanted.emplace_back(offered.contains(name) ? name : plain_name(name)));
  }

  const auto match = [&](const std::string& ours, const std::string& theirs) {
    Matches matches(wanted.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      auto found = offered.find(wanted[i]);
      if (found == offered.end() && wanted[i].starts_with(ours))
        found = offered.find(theirs + wanted[i].substr(ours.size()));
      if (found != offered.end()) matches[i] = found->second;
    }
    return matches;
  };
  const auto used = [](const Matches& matches) {
    std::set distinct(matches.begin(), matches.end());
    return distinct.size() - distinct.count(nullptr);
  };
  Matches best = match("", "");
  if (used(best) == weights.size()) return best;
  for (const std::string& prefix : prefixes) {
    for (const Matches& matches : {match(prefix, ""), match("", prefix)}) {
      if (used(matches) > used(best)) best = matches;
    }
  }
  return best;
}

bool lies_in(const std::string& name, const std::string& module) {
  return name == module || name.starts_with(module + ".");
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace

NamedTensors read_weights(const Path& path) {
  if (is_checkpoint(path)) return read_checkpoint(path, kModelName);
  const WeightFiles found(path);
  NamedTensors weights;
  for (const Path& file : found.files()) {
    std::set<std::string> names;
    for (auto& entry : load_safetensors(file)) {
      names.insert(weights.emplace_back(std::move(entry)).first);
    }
    found.check_names(file, names);
  }
  return weights;
}

std::uint64_t weights_fingerprint(const Path& path) {
  // A manifest has the checksums of its files.
  return is_checkpoint(path) ? fingerprint(Bytes::map(path / "manifest.json").view())
                             : WeightFiles(path).fingerprint();
}

void load_weights(const torch::nn::Module& model, const NamedTensors& weights, const Path& origin,
                  bool keep_head) {
  const std::string file = short_path(origin);
  const NamedTensors parameters = named_parameters(model);
  const std::string head = parameters.empty() ? "" : module_of(parameters.back().first);
  const NamedTensors state = named_tensors(model);
  const auto matches = match_names(state, weights);

  const c10::NoGradGuard no_grad;
  // Tied tensors need be there under one name only.
  std::set<const void*> settled;
  std::map<const void*, const NamedTensors::value_type*> loaded;
  for (std::size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    const bool kept = keep_head && lies_in(name, head);
    const bool optional =
        name.ends_with("num_batches_tracked") || (i >= parameters.size() && is_constant(name));
    if (kept || optional || matches[i] != nullptr) settled.insert(tensor.unsafeGetTensorImpl());
    if (kept || matches[i] == nullptr) continue;
    const at::Tensor& found = matches[i]->second;
    if (found.sizes() != tensor.sizes()) {
      refuse(file, ": ", name, " has the shape ", found.sizes(), ", but this job's model needs ",
             tensor.sizes(),
             lies_in(name, head)
                 ? ". To start from weights for other classes, set model.replace_head = true."
                 : "");
    }
    const auto [twin, first] = loaded.emplace(tensor.unsafeGetTensorImpl(), matches[i]);
    if (first) {
      tensor.copy_(found);
    } else if (!tensor.equal(found.to(tensor.device(), tensor.scalar_type())) &&
               !tensor.isnan().any().item<bool>()) {
      refuse(file, " has different ", twin->second->first, " and ", matches[i]->first,
             ", but this job's model ties them");
    }
  }
  const std::set used(matches.begin(), matches.end());
  std::vector<std::string> extra;
  for (const auto& entry : weights) {
    if (!used.contains(&entry) && !is_constant(entry.first)) extra.push_back(entry.first);
  }
  for (const auto& [name, tensor] : state) {
    if (settled.contains(tensor.unsafeGetTensorImpl())) continue;
    refuse(file, " has no ", name,
           extra.empty() ? "" : "; the nearest that it has is " + nearest(name, extra));
  }
  if (!extra.empty()) {
    refuse(file, " has ", counted(std::ssize(extra), "tensor"),
           " that this job's model has no place for, such as ", std::ranges::min(extra));
  }
}

void convert(const torch::nn::Module& model, at::Device device, at::ScalarType dtype) {
  const NamedTensors tensors = named_tensors(model);
  // A running mean moves by too little for bfloat16, and BatchNorm wants one type for its tensors.
  std::set<std::string> norms;
  for (const auto& [name, tensor] : tensors) {
    if (dtype == at::kBFloat16 && name.ends_with(".running_mean")) norms.insert(module_of(name));
  }
  for (const auto& [name, tensor] : tensors) {
    const bool stays = !tensor.is_floating_point() || norms.contains(module_of(name));
    tensor.set_data(tensor.detach().to(device, stays ? tensor.scalar_type() : dtype));
  }
}

void freeze(const torch::nn::Module& model, const Config& config) {
  const NamedTensors parameters = named_parameters(model);
  const std::string origin = config.document.origin("model.freeze");
  for (const std::string& wanted : config.model.freeze) {
    std::vector<std::string> others;
    for (const auto& [name, tensor] : parameters) {
      if (lies_in(name, wanted)) {
        tensor.requires_grad_(false);
      } else {
        others.push_back(name.substr(0, name.find('.', wanted.rfind('.') + 2)));
      }
    }
    if (others.size() == parameters.size()) {
      refuse(origin, ": model.freeze has ", in_quotes(wanted),
             ", but the model has no such part; the nearest is ", nearest(wanted, others));
    }
  }
  if (std::ranges::none_of(parameters,
                           [](const auto& entry) { return entry.second.requires_grad(); })) {
    refuse(origin, ": the model has no parameter left to train");
  }
}

std::vector<at::Tensor> distinct_parameters(const torch::nn::Module& model) {
  std::vector<at::Tensor> distinct;
  std::set<const void*> seen;
  for (const auto& [name, tensor] : named_parameters(model)) {
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) distinct.push_back(tensor);
  }
  return distinct;
}

}  // namespace allstep::trainer
