// Joining the ranks' values into one.

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <allstep/gather.h>

#include <algorithm>
#include <exception>
#include <numeric>

#include "common/text.h"
#include "runtime/base/dict_index.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/answered.h"
#include "runtime/objects/results.h"

namespace allstep {
namespace {

using detail::concat;

struct Part {
  int rank;
  const Value* value;

  const at::Tensor& tensor() const { return value->as<at::Tensor>(); }
};
using Parts = std::vector<Part>;

bool is_scalar(const Value& value) {
  return value.is<bool>() || value.is<std::int64_t>() || value.is<double>() ||
         value.is<std::string>();
}

std::vector<std::string> sorted_keys(const Value& dict) {
  std::vector<std::string> keys;
  for (const auto& [key, field] : dict.as<Dict>()) keys.push_back(key);
  std::ranges::sort(keys);
  return keys;
}

std::string describe(const Value& value) {
  if (value.is<at::Tensor>()) {
    return concat(value.as<at::Tensor>().scalar_type(), value.as<at::Tensor>().sizes());
  }
  if (value.is<Tuple>()) return concat("tuple of ", value.as<Tuple>().size());
  if (value.is<Dict>()) return concat("dict of ", detail::join(sorted_keys(value)));
  return std::string(value.kind());
}

/// In a type that index_copy_() takes.
at::Tensor as_bits(const at::Tensor& tensor) {
  for (const at::ScalarType type : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (c10::elementSize(type) == tensor.itemsize()) return tensor.view(type);
  }
  return tensor;
}

class Joiner {
 public:
  /// `indices` has each rank's, or nothing.
  Joiner(const Group& group, const GatherOptions& options, const std::vector<at::Tensor>& indices,
         const Call& call)
      : group_(group), options_(options), call_(call) {
    if (indices.empty()) return;
    for (const at::Tensor& of_rank : indices) samples_.push_back(of_rank.numel());
    order_ = at::cat(indices).argsort(/*stable=*/true, 0, /*descending=*/false);
  }

  Value join(Parts parts, const std::string& path) const {
    std::erase_if(parts, [](const Part& part) { return part.value->is_none(); });
    if (parts.empty()) return {};
    const Value& first = *parts[0].value;
    for (const Part& part : parts) {
      if (part.value->kind() != first.kind() && !(is_scalar(first) && is_scalar(*part.value))) {
        refuse(parts, path, "the kinds differ");
      }
    }
    if (first.is<at::Tensor>()) return join_tensors(parts, path);
    if (first.is<List>()) return join_lists(parts, path);
    if (first.is<Tuple>()) return join_tuples(parts, path);
    if (first.is<Dict>()) return join_dicts(parts, path);
    List scalars;
    for (const Part& part : parts) scalars.push_back(*part.value);
    return scalars;
  }

 private:
  [[noreturn]] void refuse(const Parts& parts, const std::string& path,
                           const std::string& reason) const {
    std::string message = concat("gather at ", call_.place(), " cannot join ",
                                 path.empty() ? "the value" : '"' + path + '"', ": ", reason);
    for (const Part& part : parts) {
      message +=
          concat("\n  rank ", group_.state().global_rank(part.rank), ": ", describe(*part.value));
      if (!order_.defined()) continue;
      // A list's length matters only here, and Python packs long lists everywhere else.
      if (part.value->is<List>()) message += concat(" of ", part.value->as<List>().size());
      message += concat(", with ", samples_[part.rank], " indices");
    }
    throw Error(message);
  }

  static std::string below(const std::string& path, const std::string& key) {
    return path.empty() ? key : concat(path, '/', key);
  }

  std::int64_t batch_dim(std::string path) const {
    while (!path.empty()) {
      if (const auto found = options_.dims.find(path); found != options_.dims.end()) {
        return found->second;
      }
      const std::size_t slash = path.rfind('/');
      path.resize(slash == std::string::npos ? 0 : slash);
    }
    return options_.dim;
  }

  template <typename Count>
  void check_samples(const Parts& parts, const std::string& path, const Count& count) const {
    if (!order_.defined()) return;
    std::vector<std::int64_t> counts(samples_.size());
    for (const Part& part : parts) counts[part.rank] = count(part);
    if (counts != samples_) refuse(parts, path, "it does not have one sample for each index");
  }

  List in_order(List items) const {
    if (!order_.defined()) return items;
    List sorted;
    sorted.reserve(items.size());
    const auto* order = order_.const_data_ptr<std::int64_t>();
    for (std::size_t next = 0; next < items.size(); ++next) {
      sorted.push_back(std::move(items[order[next]]));
    }
    return sorted;
  }

  Value join_lists(const Parts& parts, const std::string& path) const {
    check_samples(parts, path, [](const Part& part) { return part.value->as<List>().size(); });
    std::size_t count = 0;
    for (const Part& part : parts) count += part.value->as<List>().size();
    List items;
    items.reserve(count);
    for (const Part& part : parts) {
      const List& list = part.value->as<List>();
      items.insert(items.end(), list.begin(), list.end());
    }
    return in_order(std::move(items));
  }

  Value join_tuples(const Parts& parts, const std::string& path) const {
    const std::size_t count = parts[0].value->as<Tuple>().size();
    for (const Part& part : parts) {
      if (part.value->as<Tuple>().size() != count)
        refuse(parts, path, "the tuples' lengths differ");
    }
    Tuple joined;
    for (std::size_t index = 0; index < count; ++index) {
      Parts fields = parts;
      for (Part& field : fields) field.value = &(*field.value)[index];
      joined.push_back(join(std::move(fields), below(path, std::to_string(index))));
    }
    return joined;
  }

  Value join_dicts(Parts parts, const std::string& path) const {
    std::erase_if(parts, [](const Part& part) { return part.value->as<Dict>().empty(); });
    Dict joined;
    if (parts.empty()) return joined;
    const Dict& first = parts[0].value->as<Dict>();
    std::vector<detail::DictIndex> dicts;
    dicts.reserve(parts.size());
    for (const Part& part : parts) {
      const detail::DictIndex& dict = dicts.emplace_back(*part.value);
      const auto has = [&](const auto& field) { return dict.find(field.first) != nullptr; };
      if (dict.size() != dicts[0].size() || !std::ranges::all_of(first, has)) {
        refuse(parts, path, "the dicts' keys differ");
      }
    }
    joined.reserve(first.size());
    for (const auto& [key, unused] : first) {
      Parts fields = parts;
      for (std::size_t index = 0; index < fields.size(); ++index) {
        fields[index].value = dicts[index].find(key);
      }
      joined.emplace_back(key, join(std::move(fields), below(path, key)));
    }
    return joined;
  }

  Value join_tensors(Parts parts, const std::string& path) const {
    // A rank without samples cannot know the shape or type, so its tensor has no say in them.
    const std::int64_t named_dim = batch_dim(path);
    const auto has_dim = [&](const Part& part) {
      return named_dim >= -part.tensor().dim() && named_dim < part.tensor().dim();
    };
    const auto is_empty = [&](const Part& part) {
      return has_dim(part) ? part.tensor().size(named_dim) == 0 : part.tensor().numel() == 0;
    };
    if (std::ranges::all_of(parts, is_empty)) {
      check_samples(parts, path, [](const Part& /*part*/) { return 0; });
      return options_.ragged == Ragged::Keep ? List() : *parts[0].value;
    }
    std::erase_if(parts, is_empty);

    std::vector<at::Tensor> tensors;
    for (const Part& part : parts) {
      tensors.push_back(part.tensor());
      if (tensors.back().scalar_type() != tensors[0].scalar_type()) {
        refuse(parts, path, "the types differ");
      }
      if (tensors.back().dim() != tensors[0].dim()) {
        refuse(parts, path, "the numbers of dimensions differ");
      }
    }
    if (tensors[0].dim() == 0) return at::stack(tensors);
    if (!has_dim(parts[0])) refuse(parts, path, concat("it has no dimension ", named_dim));
    const std::int64_t dim = named_dim < 0 ? named_dim + tensors[0].dim() : named_dim;
    check_samples(parts, path, [&](const Part& part) { return part.tensor().size(dim); });

    if (options_.ragged == Ragged::Keep) {
      List samples;
      for (const at::Tensor& tensor : tensors) {
        std::ranges::copy(tensor.unbind(dim), std::back_inserter(samples));
      }
      return in_order(std::move(samples));
    }
    if (pad(tensors, dim) && options_.ragged == Ragged::Refuse) {
      refuse(parts, path,
             concat("the shapes differ outside batch dimension ", dim,
                    ". Name the right one in `dims`, or set `ragged` to pad or keep"));
    }
    return order_.defined() ? cat_in_order(tensors, dim) : at::cat(tensors, dim);
  }

  /// Sorting after cat() would take as much memory again.
  at::Tensor cat_in_order(const std::vector<at::Tensor>& tensors, std::int64_t dim) const {
    std::vector<std::int64_t> shape = tensors[0].sizes().vec();
    shape[dim] = order_.numel();
    at::Tensor joined = tensors[0].new_empty(shape);
    const at::Tensor places = order_.argsort();
    for (std::int64_t done = 0; const at::Tensor& tensor : tensors) {
      as_bits(joined).index_copy_(dim, places.narrow(0, done, tensor.size(dim)), as_bits(tensor));
      done += tensor.size(dim);
    }
    return joined;
  }

  /// Pads all dimensions but `dim` to the largest. Returns whether any needed it.
  bool pad(std::vector<at::Tensor>& tensors, std::int64_t dim) const {
    std::vector<std::int64_t> shape(tensors[0].dim());
    for (const at::Tensor& tensor : tensors) {
      std::ranges::transform(shape, tensor.sizes(), shape.begin(),
                             [](auto left, auto right) { return std::max(left, right); });
    }
    bool padded_any = false;
    for (at::Tensor& tensor : tensors) {
      shape[dim] = tensor.size(dim);
      if (tensor.sizes() == shape) continue;
      const at::Tensor padded = tensor.new_full(shape, options_.padding);
      padded.as_strided(tensor.sizes(), padded.strides()).copy_(tensor);
      tensor = padded;
      padded_any = true;
    }
    return padded_any;
  }

  const Group& group_;
  const GatherOptions& options_;
  const Call& call_;
  std::vector<std::int64_t> samples_;  ///< Of each rank.
  at::Tensor order_;
};

/// Each of `all` is a rank's value and its indices.
Value join_ranks(const Group& group, const std::vector<Value>& all, const GatherOptions& options,
                 const Call& call) {
  Parts parts;
  std::vector<at::Tensor> indices;
  for (int rank = 0; rank < group.size(); ++rank) {
    parts.push_back({rank, &all[rank][0]});
    if (!all[rank][1].is_none()) indices.push_back(all[rank][1].as<at::Tensor>());
  }
  if (!indices.empty() && indices.size() != parts.size()) {
    throw Error(concat("gather at ", call.place(), " was given indices on some ranks only"));
  }
  return Joiner(group, options, indices, call).join(std::move(parts), "");
}

}  // namespace

Value gather(const Group& group, const Value& value, const GatherOptions& options,
             const Call& call) {
  const detail::Answers::Question question(group.state(), "gather", call);
  const auto to = options.to ? std::optional(question.root(*options.to)) : std::nullopt;
  if (to && (*to < 0 || *to >= group.size())) {
    throw Error(
        concat("gather at ", call.place(), ": there is no rank ", *to, " among ", group.size()));
  }
  const Value mine = options.indices ? at::tensor(*options.indices, at::kLong) : Value();
  const auto [all, only_to] =
      detail::gather_results(group, detail::Outline::of_pair(value, mine), to, call);
  Value joined;
  std::exception_ptr failure;
  std::string problem;
  try {
    if (!all.empty()) joined = join_ranks(group, all, options, call);
  } catch (const std::exception& error) {
    failure = std::current_exception();
    problem = error.what();
  }
  // All ranks throw if it cannot be done.
  const Call verdict = call.as("gathered");
  const bool refused = only_to && group.any(failure != nullptr, verdict);
  if (refused) problem = broadcast(group, problem, *only_to, verdict).as<std::string>();
  if (failure) std::rethrow_exception(failure);
  if (refused) throw Error(problem);
  return settled(question,
                 options.to.value_or(group.rank()) == group.rank() ? std::move(joined) : Value());
}

}  // namespace allstep
