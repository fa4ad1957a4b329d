#include "runtime/replica/buffer_sync.h"

#include <ATen/ops/empty.h>
#include <allstep/gather.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <vector>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/dict_index.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/comm/comm.h"
#include "runtime/replica/model_sync.h"

namespace allstep::detail {
namespace {

/// The fields of what the ranks tell each other of a buffer.
enum BufferField : std::uint8_t { Description, IsDense, ElementType, Sizes };

Dict report_buffers(const NamedTensors& buffers) {
  Dict report;
  for (const auto& [name, buffer] : buffers) {
    report.emplace_back(name, Tuple{describe_buffer(buffer), buffer.layout() == at::kStrided,
                                    static_cast<int>(buffer.scalar_type()),
                                    List(buffer.sizes().begin(), buffer.sizes().end())});
  }
  return report;
}

std::string description_in(const Value* report) {
  return report == nullptr ? "none" : (*report)[Description].as<std::string>();
}

std::vector<std::int64_t> sizes_in(const Value& report) {
  std::vector<std::int64_t> sizes;
  for (const Value& size : report[Sizes].as<List>()) sizes.push_back(size.as<std::int64_t>());
  return sizes;
}

bool can_take_shape(const Value* mine, const Value* roots, bool had_samples) {
  if (mine == nullptr || roots == nullptr) return false;
  if (!(*mine)[IsDense].as<bool>() || !(*roots)[IsDense].as<bool>()) return false;
  const std::vector<std::int64_t> sizes = sizes_in(*mine);
  const bool only_strides_differ =
      sizes == sizes_in(*roots) &&
      (*mine)[ElementType].as<std::int64_t>() == (*roots)[ElementType].as<std::int64_t>();
  return !had_samples || std::ranges::count(sizes, 0) > 0 || only_strides_differ;
}

/// Equal on all ranks if their buffers can be broadcast as they are.
std::uint64_t buffer_outline(const NamedTensors& buffers) {
  std::uint64_t hash = 0;
  for (const auto& [name, buffer] : buffers) {
    hash = mix(stable_hash(name, hash), static_cast<std::uint64_t>(buffer.scalar_type()));
    for (const std::int64_t size : buffer.sizes()) hash = mix(hash, size);
    if (buffer.layout() != at::kStrided || !repeated_dims(buffer).empty()) {
      hash = stable_hash(describe_buffer(buffer), hash);
    }
  }
  return hash;
}

void match_buffers(const Group& group, const NamedTensors& buffers, int root, bool had_samples,
                   const Call& call) {
  const std::vector<Value> all =
      gather_each(group, Tuple{report_buffers(buffers), had_samples}, call);
  const Value& roots = all[root][0];
  const DictIndex roots_by_name(roots);
  std::map<std::string, const Value*> reshaped;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Value& theirs = all[rank][0];
    const DictIndex theirs_by_name(theirs);
    const auto refuse = [&](const std::string& name, const std::string& of_root,
                            const std::string& of_rank) {
      throw Error(concat("buffer ", name, " differs between ranks after the step at ", call.place(),
                         ":\n  rank ", group.state().global_rank(root), " has ", of_root,
                         "\n  rank ", group.state().global_rank(rank), " has ", of_rank,
                         "\nIf it is a cache, register it with persistent=False. If each rank is "
                         "to keep its own, make the Replica with sync_buffers off."));
    };
    for (const Value* side : {&roots, &theirs}) {
      for (const auto& [name, unused] : side->as<Dict>()) {
        const Value* of_root = roots_by_name.find(name);
        const Value* of_rank = theirs_by_name.find(name);
        if (description_in(of_root) == description_in(of_rank)) continue;
        if (!can_take_shape(of_rank, of_root, all[rank][1].as<bool>())) {
          refuse(name, description_in(of_root), description_in(of_rank));
        }
        reshaped[name] = of_root;
      }
    }
    for (std::size_t index = 0; index < roots.as<Dict>().size(); ++index) {
      const std::string& name = roots.as<Dict>()[index].first;
      const std::string& other = theirs.as<Dict>()[index].first;
      if (name != other) refuse(name, "it first", concat(other, " before it"));
    }
  }
  for (const auto& [name, buffer] : buffers) {
    const auto found = reshaped.find(name);
    if (found == reshaped.end()) continue;
    const Value& wanted = *found->second;
    const auto type = static_cast<at::ScalarType>(wanted[ElementType].as<std::int64_t>());
    const c10::InferenceMode as_it_was_made(buffer.is_inference());
    buffer.set_data(group.rank() == root
                        ? buffer.detach().contiguous()
                        : at::empty(sizes_in(wanted), buffer.options().dtype(type)));
  }
}

}  // namespace

std::string describe_buffer(const at::Tensor& buffer) {
  std::string text = concat(buffer.scalar_type(), buffer.sizes());
  if (buffer.layout() != at::kStrided && !buffer.is_mkldnn()) {
    text += concat(", ", buffer.layout(), " with ", buffer._nnz(), " entries");
    if (buffer.is_sparse() && buffer.is_coalesced()) text += ", coalesced";
  }
  if (const auto dims = repeated_dims(buffer); !dims.empty()) {
    text += concat(", expanded along ", at::IntArrayRef(dims));
  }
  return text;
}

BufferShapes shapes_of(const NamedTensors& buffers) {
  BufferShapes shapes;
  for (const auto& [name, buffer] : buffers) shapes[name] = describe_buffer(buffer);
  return shapes;
}

void sync_buffers(const Group& group, const NamedTensors& buffers, int root, bool had_samples,
                  const Call& call) {
  if (buffers.empty()) return;
  const auto mine = static_cast<std::int64_t>(buffer_outline(buffers) >> 1);
  const auto extremes = group.state().reduce<std::int64_t>({mine, -mine}, ReduceOp::Max, call);
  if (extremes[0] != -extremes[1]) match_buffers(group, buffers, root, had_samples, call);
  broadcast_tensors(group, buffers, root, call);
}

void broadcast_matching(const Group& group, const NamedTensors& buffers, const Call& call) {
  const std::vector<Value> all = gather_each(group, report_buffers(buffers), call);
  const std::map<std::string, at::Tensor> by_name(buffers.begin(), buffers.end());
  const std::vector<DictIndex> reports(all.begin(), all.end());
  NamedTensors matching;
  for (const auto& field : all[0].as<Dict>()) {
    const bool same = std::ranges::all_of(reports, [&](const DictIndex& of_rank) {
      return description_in(of_rank.find(field.first)) == description_in(&field.second);
    });
    if (same) matching.emplace_back(field.first, by_name.at(field.first));
  }
  broadcast_tensors(group, matching, 0, call);
}

}  // namespace allstep::detail
