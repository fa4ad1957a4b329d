#include "trainer/tasks/weights.h"

#include <allstep/checkpoints.h>
#include <allstep/safetensors.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <set>

#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// Without what DDP and torch.compile put in front, and the part that only some GPT-2 files have.
std::string plain_name(std::string_view name) {
  for (const std::string_view prefix : {"module.", "_orig_mod.", "module.", "transformer."}) {
    if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
  }
  return std::string(name);
}

/// Published GPT-2 files hold their causal masks.
bool is_mask(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
}

bool lies_in(const std::string& name, const std::string& module) {
  return name == module || name.starts_with(module + ".");
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace

NamedTensors read_weights(const Path& path) {
  if (!is_folder(path)) return load_safetensors(path);
  if (!is_present(path / "manifest.json")) {
    refuse(short_path(path), " is a folder, but no checkpoint. Name a .safetensors file, or a ",
           "folder such as checkpoints/step-000000500.");
  }
  return read_checkpoint(path, kModelName);
}

void load_weights(const torch::nn::Module& model, const NamedTensors& weights, const Path& origin,
                  bool keep_head) {
  const std::string file = short_path(origin);
  const std::string head = module_of(named_parameters(model).back().first);
  const NamedTensors state = named_tensors(model);
  std::set<std::string> names;
  for (const auto& [name, tensor] : state) names.insert(name);
  std::map<std::string, at::Tensor> unused;
  for (const auto& [name, tensor] : weights)
    unused[names.contains(name) ? name : plain_name(name)] = tensor;

  const c10::NoGradGuard no_grad;
  std::set<const void*> settled;
  for (const auto& [name, tensor] : state) {
    auto found = unused.extract(unused.contains(name) ? name : plain_name(name));
    const bool kept = keep_head && lies_in(name, head);
    if (kept || found || name.ends_with("num_batches_tracked"))
      settled.insert(tensor.unsafeGetTensorImpl());
    if (kept || !found) continue;
    if (found.mapped().sizes() != tensor.sizes()) {
      refuse(file, ": ", name, " has the shape ", found.mapped().sizes(),
             ", but this job's model needs ", tensor.sizes(),
             lies_in(name, head)
                 ? ". To start from weights for other classes, set model.replace_head = true."
                 : "");
    }
    tensor.copy_(found.mapped());
  }
  std::vector<std::string> extra;
  for (const auto& [name, tensor] : unused) {
    if (!is_mask(name)) extra.push_back(name);
  }
  // Tied tensors need be there under one name only.
  for (const auto& [name, tensor] : state) {
    if (settled.contains(tensor.unsafeGetTensorImpl())) continue;
    refuse(file, " has no ", name,
           extra.empty() ? "" : "; the nearest that it has is " + nearest(name, extra));
  }
  if (!extra.empty()) {
    refuse(file, " has ", counted(std::ssize(extra), "tensor"),
           " that this job's model has no place for, such as ", extra[0]);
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
