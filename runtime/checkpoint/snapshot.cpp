#include "runtime/checkpoint/snapshot.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/values/value_json.h"

namespace allstep::detail {

void Snapshot::clear() {
  spare_ = {std::make_move_iterator(tensors_.begin()), std::make_move_iterator(tensors_.end())};
  tensors_.clear();
  shards_.clear();
  values_ = nlohmann::json::object();
  std::ranges::fill(dealt_, 0);
}

void Snapshot::add(const std::string& name, Stateful& object) {
  prefix_ = name + "/";
  values_[name] = nlohmann::json::object();
  object.save_state(*this);
}

void Snapshot::value(const std::string& name, const Value& value) {
  if (rank_ != 0) return;
  int count = 0;
  values_[prefix_.substr(0, prefix_.size() - 1)][name] =
      value_to_json(value, [&](const at::Tensor& tensor) {
        const std::string key = concat(prefix_, name, '/', count++);
        copy(key, tensor);
        return nlohmann::json(key);
      });
}

void Snapshot::tensor(const std::string& name, const at::Tensor& tensor) {
  check_storable(prefix_ + name, tensor);
  const auto writer = std::ranges::min_element(dealt_);
  *writer += tensor.nbytes();
  if (writer - dealt_.begin() == rank_) copy(prefix_ + name, tensor);
}

void Snapshot::shard(const std::string& name, const at::Tensor& whole, std::int64_t begin,
                     const at::Tensor& elements) {
  if (elements.numel() == 0) return;
  copy(prefix_ + name, elements);
  shards_.push_back({prefix_ + name, whole.sizes().vec(), whole.strides().vec(), begin});
}

void Snapshot::copy(const std::string& key, const at::Tensor& tensor) {
  check_storable(key, tensor);
  const auto spare = spare_.extract(key);
  const bool fits = spare && spare.mapped().sizes() == tensor.sizes() &&
                    spare.mapped().scalar_type() == tensor.scalar_type();
  const at::Tensor target =
      fits ? spare.mapped()
           : at::empty(tensor.sizes(),
                       at::dtype(tensor.scalar_type()).pinned_memory(tensor.is_cuda()));
  tensors_.emplace_back(key, target.copy_(tensor.detach()));
}

TensorFile Snapshot::file() const {
  TensorFile file{tensors_};
  for (const auto& [name, shape, strides, begin] : shards_) {
    file.metadata[name] =
        nlohmann::json{{"shape", shape}, {"strides", strides}, {"begin", begin}}.dump();
  }
  return file;
}

}  // namespace allstep::detail
