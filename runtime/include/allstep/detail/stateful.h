#pragma once

#include <allstep/value.h>

#include <cstdint>
#include <string>

namespace allstep::detail {

/// Takes one object's state for a checkpoint. Tensors are copied before save() returns.
class StateWriter {
 public:
  virtual ~StateWriter() = default;

  /// These two are the same on all ranks.
  virtual void value(const std::string& name, const Value& value) = 0;
  virtual void tensor(const std::string& name, const at::Tensor& tensor) = 0;

  /// This rank's part of a tensor laid out like `whole`: elements from `begin` on, in memory order.
  virtual void shard(const std::string& name, const at::Tensor& whole, std::int64_t begin,
                     const at::Tensor& elements) = 0;
};

/// Gives back what a StateWriter took, with shards joined, in CPU memory that the caller must copy.
class StateReader {
 public:
  virtual ~StateReader() = default;

  virtual std::int64_t step() const = 0;
  virtual Value value(const std::string& name) const = 0;
  virtual at::Tensor tensor(const std::string& name) const = 0;
  /// The names given to StateWriter::tensor() and shard().
  virtual std::vector<std::string> tensor_names() const = 0;
};

/// Something that Checkpoints can track. Both functions are collective.
class Stateful {
 public:
  virtual ~Stateful() = default;

  virtual void save_state(StateWriter& writer) = 0;
  virtual void load_state(const StateReader& reader) = 0;
};

}  // namespace allstep::detail
