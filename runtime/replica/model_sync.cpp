#include "runtime/replica/model_sync.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "common/text.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/difference.h"
#include "runtime/replica/buffer_sync.h"

namespace allstep::detail {
namespace {

// Below this size a collective of its own costs more than copying a tensor twice.
constexpr std::size_t kPackedBytes = std::size_t{64} << 10;

List describe(const Model& model, at::Device device) {
  List lines;
  std::unordered_map<const void*, std::string> first_names;
  for (const auto& [name, tensor] : model.parameters) {
    std::string line = concat("parameter ", name, ": ", tensor.scalar_type(), tensor.sizes());
    if (!tensor.is_contiguous()) line += concat(" with strides ", tensor.strides());
    if (tensor.device() != device) line += concat(" on ", tensor.device());
    const auto [first, is_new] = first_names.try_emplace(tensor.unsafeGetTensorImpl(), name);
    lines.emplace_back(is_new ? line : concat(line, " tied to ", first->second));
  }
  for (const auto& [name, tensor] : model.buffers()) {
    lines.emplace_back(concat("buffer ", name, ": ", describe_buffer(tensor)));
  }
  return lines;
}

}  // namespace

void check_same_model(const Group& group, const Model& model, const Call& call) {
  const List lines = describe(model, group.device());
  std::uint64_t hash = 0;
  for (const Value& line : lines) hash = stable_hash(line.as<std::string>(), mix(hash, 1));
  const auto mine = static_cast<std::int64_t>(hash >> 1);
  const auto extremes =
      group.state().reduce<std::int64_t>({mine, -mine}, ReduceOp::Max, call.as("make a Replica"));
  if (extremes[0] == -extremes[1]) return;

  Dict numbered;
  for (const Value& line : lines) numbered.emplace_back(concat(numbered.size()), line);
  std::string message =
      concat("the model of the Replica at ", call.place(), " differs between ranks:");
  const Difference difference = compare_ranks(group, numbered, call).value();
  for (const auto& [line, ranks] : std::span(difference.sides).first(2)) {
    message += concat("\n  rank ", ranks[0], " has ",
                      line.is_none() ? "nothing more" : line.as<std::string>());
  }
  throw Error(message);
}

NamedTensors distinct_parameters(const NamedTensors& parameters) {
  NamedTensors distinct;
  std::unordered_set<const void*> seen;
  for (const auto& [name, tensor] : parameters) {
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    if (!tensor.is_non_overlapping_and_dense()) tensor.set_data(tensor.detach().contiguous());
    distinct.emplace_back(name, tensor);
  }
  return distinct;
}

std::vector<int> expected_sparse(const Model& model, const Parameters& parameters) {
  std::vector<int> sparse;
  std::unordered_set<int> dense;
  for (const auto& [name, tensor] : model.parameters) {
    const int index = parameters.find(tensor).value();
    if (std::ranges::count(model.sparse, name) > 0) {
      sparse.push_back(index);
    } else {
      dense.insert(index);
    }
  }
  std::erase_if(sparse, [&](int index) { return dense.contains(index); });
  return sparse;
}

void broadcast_tensors(const Group& group, const NamedTensors& tensors, int root,
                       const Call& call) {
  // A buffer that was replaced in inference mode can be written to only there.
  std::optional<c10::InferenceMode> inference;
  if (std::ranges::any_of(tensors, [](const auto& named) { return named.second.is_inference(); })) {
    inference.emplace();
  }
  std::map<std::pair<at::DeviceType, at::ScalarType>, std::vector<at::Tensor>> packs;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_quantized() || tensor.is_mkldnn() || tensor.is_meta()) {
      throw Error(concat("buffer ", name, " at ", call.place(), " is a ", tensor.toString(),
                         ", which cannot be sent between ranks: make it a plain attribute"));
    }
    for (const at::Tensor& part : dense_parts(tensor.variable_data())) {
      const at::Tensor data = as_plain(first_along(part.variable_data(), repeated_dims(part)));
      if (data.nbytes() >= kPackedBytes) {
        group.broadcast(data, root, call);
      } else if (data.numel() > 0) {
        packs[{data.device().type(), data.scalar_type()}].push_back(data);
      }
    }
  }
  for (const auto& [kind, parts] : packs) {
    // Strides may differ between ranks, so they must not decide what is packed.
    std::vector<at::Tensor> flat;
    std::vector<std::int64_t> counts;
    for (const at::Tensor& part : parts) {
      flat.push_back(part.dim() == 1 ? part : part.reshape(-1));
      counts.push_back(part.numel());
    }
    const at::Tensor pack = at::cat(flat);
    group.broadcast(pack, root, call);
    if (group.rank() == root) continue;
    flat = pack.split_with_sizes(counts);
    for (std::size_t index = 0; index < parts.size(); ++index) {
      if (parts[index].dim() != 1) flat[index] = flat[index].view(parts[index].sizes());
    }
    at::_foreach_copy_(parts, flat);
  }
}

}  // namespace allstep::detail
