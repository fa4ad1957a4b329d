#include "runtime/checkpoint/snapshot.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/base/tensor_parts.h"
#include "runtime/base/value_json.h"
#include "runtime/checkpoint/formats/json.h"
#include "runtime/checkpoint/keys.h"

namespace allstep::detail {

namespace {

void refuse_opaque(const std::string& key, const at::Tensor& tensor) {
  if (!tensor.is_quantized() && !tensor.is_mkldnn() && !tensor.is_meta() && !tensor.is_nested())
    return;
  throw Error(concat("cannot save ", key, ": it is a ", tensor.toString(),
                     ", and a checkpoint holds dense and sparse tensors"));
}

}  // namespace

void Snapshot::start() {
  notes_.clear();
  for (const std::size_t place : std::exchange(from_device_, {})) tensors_[place] = {};
  spare_ = {std::make_move_iterator(tensors_.begin()), std::make_move_iterator(tensors_.end())};
  tensors_.clear();
  shards_.clear();
  values_ = nlohmann::json::object();
  rank_ = group_.rank();
  dealt_.assign(group_.size(), 0);
}

void Snapshot::add(const std::string& name, const StateDict& state) {
  values_[name] = nlohmann::json::object();
  for (const StateEntry& entry : state.tensors) add_tensor(concat(name, '/', entry.key), entry);
  for (const StateEntry& field : state.fields) add_field(name, field);
}

void Snapshot::add_field(const std::string& object, const StateEntry& field) {
  const std::string key = concat(object, '/', field.key);
  if (field.placement == Placement::PerRank) {
    const std::string own = own_key(rank_, key);
    std::string text = nlohmann::json{{"value", to_json(own, field.value)}}.dump();
    return copy(own, at::from_blob(text.data(), {std::ssize(text)}, at::kByte));
  }
  const bool deals = field.placement == Placement::Replicated;
  if (!deals && rank_ != 0) return;
  nlohmann::json outline =
      to_json(key, field.value, [&](const std::string& name, const at::Tensor& tensor) {
        if (deals && is_worth_dealing(tensor) ? deal(tensor) : rank_ == 0) copy(name, tensor);
      });
  if (rank_ == 0) values_[object][field.key] = std::move(outline);
}

void Snapshot::add_tensor(const std::string& key, const StateEntry& entry) {
  const auto& tensor = entry.value.as<at::Tensor>();
  refuse_opaque(key, tensor);
  if (entry.placement != Placement::Sharded) {
    if (entry.placement == Placement::Replicated ? deal(tensor) : rank_ == 0) copy(key, tensor);
  } else if (tensor.numel() > 0) {
    copy(key, tensor);
    shards_.emplace_back(key, entry.shard);
  }
}

nlohmann::json Snapshot::to_json(const std::string& key, const Value& value, const Keep& keep) {
  int count = 0;
  nlohmann::json outline = value_to_json(value, [&](const at::Tensor& tensor) {
    const std::string name = concat(key, '/', count++);
    keep ? keep(name, tensor) : copy(name, tensor);
    return nlohmann::json(name);
  });
  try {
    parse_json(concat(R"({"values": {"object": {"field": )", outline.dump(), "}}}"));
  } catch (const Error& error) {
    throw Error(concat("cannot save ", key, ", since it could not be read back: ", error.what()));
  }
  return outline;
}

bool Snapshot::deal(const at::Tensor& tensor) {
  const auto writer = std::ranges::min_element(dealt_);
  *writer += dense_parts(tensor.detach()).back().nbytes();
  return writer - dealt_.begin() == rank_;
}

void Snapshot::copy(const std::string& key, const at::Tensor& tensor) {
  refuse_opaque(key, tensor);
  at::Tensor dense = tensor.detach();
  if (dense.layout() != at::kStrided) {
    const at::Tensor sparse = dense.is_sparse() ? dense : dense.to_sparse();
    notes_[sparse_note(key)] = nlohmann::json{
        {"shape", sparse.sizes().vec()},
        {"coalesced",
         sparse.is_coalesced()}}.dump();
    copy_plain(indices_key(key), sparse._indices());
    dense = sparse._values();
  }
  const at::Tensor plain = as_plain(dense);
  if (plain.dtype() != dense.dtype()) notes_[type_note(key)] = c10::toString(dense.scalar_type());
  copy_plain(key, plain);
}

void Snapshot::copy_plain(const std::string& key, const at::Tensor& tensor) {
  check_storable(key, tensor);
  if (!tensor.is_cpu() && tensor.device() == group_.device()) {
    from_device_.push_back(tensors_.size());
    tensors_.emplace_back(key, tensor.detach());
    return;
  }
  auto spare = spare_.extract(key);
  const bool fits = spare && spare.mapped().sizes() == tensor.sizes() &&
                    spare.mapped().scalar_type() == tensor.scalar_type();
  if (!fits) {
    spare = {};
    // The parts have changed, so the old ones would lie beside the new.
    if (is_worth_dealing(tensor)) spare_.clear();
  }
  // The copy serves later saves too, which may not be in inference mode.
  const c10::InferenceMode ordinary(false);
  const at::Tensor target = fits ? spare.mapped() : at::empty(tensor.sizes(), tensor.scalar_type());
  tensors_.emplace_back(key, target.copy_(tensor.detach()));
}

void Snapshot::finish() {
  spare_.clear();
  std::vector<at::Tensor*> tensors;
  tensors.reserve(from_device_.size());
  for (const std::size_t place : from_device_) tensors.push_back(&tensors_[place].second);
  pinned_.take(std::move(tensors));
}

TensorFile Snapshot::file() const {
  TensorFile file{tensors_, notes_};
  for (const auto& [name, shard] : shards_) {
    file.metadata[name] =
        nlohmann::json{{"shape", shard.sizes}, {"strides", shard.strides}, {"begin", shard.begin}}
            .dump();
  }
  return file;
}

}  // namespace allstep::detail
