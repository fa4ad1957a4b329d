#pragma once

#include <allstep/detail/stateful.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "runtime/checkpoint/pinned_copies.h"
#include "runtime/checkpoint/tensor_file.h"

namespace allstep::detail {

/// The tensors in a value of Placement::Replicated that the ranks write in turns.
inline bool is_worth_dealing(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.nbytes() >= (1 << 16);
}

/// A copy of this rank's part of a checkpoint, which can be written while training goes on.
///
/// Tensors that all ranks have are dealt out among them, so that they copy and write in parallel.
/// The copies' memory serves the next checkpoint too.
class Snapshot {
 public:
  explicit Snapshot(const Group& group) : group_(group) {}

  /// Begins the copy for another checkpoint.
  void start();
  /// Takes an object's state, with names that start with "`name`/".
  void add(const std::string& name, const StateDict& state);

  /// Copies what lies on the device, and frees what is left of the copy before.
  void finish();

  TensorFile file() const;
  const nlohmann::json& values() const { return values_; }

 private:
  using Keep = std::function<void(const std::string& key, const at::Tensor&)>;

  void add_field(const std::string& object, const StateEntry& field);
  void add_tensor(const std::string& key, const StateEntry& entry);
  /// By default, the value's tensors are copied.
  nlohmann::json to_json(const std::string& key, const Value& value, const Keep& keep = {});
  /// Whether this rank is the one to write a tensor that all have.
  bool deal(const at::Tensor& tensor);
  void copy(const std::string& key, const at::Tensor& tensor);
  void copy_plain(const std::string& key, const at::Tensor& tensor);

  Group group_;
  int rank_ = 0;
  std::vector<std::size_t> dealt_;  ///< Bytes per rank.
  nlohmann::json values_;
  NamedTensors tensors_;
  std::vector<std::pair<std::string, ShardInfo>> shards_;
  std::map<std::string, std::string> notes_;  ///< How to turn stored tensors back.
  std::unordered_map<std::string, at::Tensor> spare_;
  PinnedCopies pinned_;
  std::vector<std::size_t> from_device_;  ///< Places in `tensors_`.
};

}  // namespace allstep::detail
