#pragma once

#include <allstep/detail/stateful.h>

#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "runtime/checkpoint/tensor_file.h"

namespace allstep::detail {

/// A copy of this rank's part of a checkpoint, which can be written while training goes on.
///
/// Tensors that all ranks have are dealt out among them, so that they copy and write in parallel.
/// The copies' memory serves the next checkpoint too.
class Snapshot : public StateWriter {
 public:
  explicit Snapshot(const Group& group) : group_(group) {}

  /// Begins the copy for another checkpoint.
  void start(std::int64_t step);
  /// Takes an object's state, with names that start with "`name`/".
  void add(const std::string& name, Stateful& object);

  TensorFile file() const;
  const nlohmann::json& values() const { return values_; }

 private:
  struct Placement {
    std::string name;
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::int64_t begin;
  };

  const Group& group() const override { return group_; }
  std::int64_t step() const override { return step_; }
  void value(const std::string& name, const Value& value) override;
  void tensor(const std::string& name, const at::Tensor& tensor) override;
  void shard(const std::string& name, const at::Tensor& whole, std::int64_t begin,
             const at::Tensor& elements) override;
  void first_ranks_tensor(const std::string& name, const at::Tensor& tensor) override;
  void own_value(const std::string& name, const Value& value) override;

  nlohmann::json to_json(const std::string& key, const Value& value);
  void copy(const std::string& key, const at::Tensor& tensor);
  void copy_plain(const std::string& key, const at::Tensor& tensor);

  Group group_;
  int rank_ = 0;
  std::int64_t step_ = 0;
  std::vector<std::size_t> dealt_;  ///< Bytes per rank.
  std::string prefix_;
  nlohmann::json values_;
  NamedTensors tensors_;
  std::vector<Placement> shards_;
  std::map<std::string, std::string> notes_;  ///< How to turn stored tensors back.
  std::unordered_map<std::string, at::Tensor> spare_;
};

}  // namespace allstep::detail
