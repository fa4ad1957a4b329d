#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace allstep::detail {

/// Takes one object's state for a checkpoint. Tensors are copied before save() returns.
class StateWriter {
 public:
  virtual ~StateWriter() = default;

  virtual const Group& group() const = 0;
  /// The number given to Checkpoints::save().
  virtual std::int64_t step() const = 0;
  /// Whether this rank alone writes, for its peers or for itself. No collective may be called then.
  virtual bool is_in_memory() const { return false; }

  /// These two are the same on all ranks.
  virtual void value(const std::string& name, const Value& value) = 0;
  virtual void tensor(const std::string& name, const at::Tensor& tensor) = 0;

  /// What value() does, for one whose large tensors are known to be the same on all ranks, and
  /// in the same order. They can then be dealt out.
  virtual void dealt_value(const std::string& name, const Value& same) { value(name, same); }

  /// This rank's part of a tensor laid out like `whole`: elements from `begin` on, in memory order.
  virtual void shard(const std::string& name, const at::Tensor& whole, std::int64_t begin,
                     const at::Tensor& elements) = 0;

  /// What tensor() does, for one that only rank 0 has or that differs: rank 0's is kept.
  virtual void first_ranks_tensor(const std::string& name, const at::Tensor& tensor) = 0;
  /// All ranks call it, each with a value of its own.
  virtual void own_value(const std::string& name, const Value& value) = 0;
};

/// Gives back what a StateWriter took, with shards joined, in CPU memory that the caller must copy.
class StateReader {
 public:
  virtual ~StateReader() = default;

  virtual std::int64_t step() const = 0;
  /// Whether one rank wrote it, and only some read it. No collective may be called then.
  virtual bool is_in_memory() const { return false; }
  virtual bool has_value(const std::string& name) const = 0;
  virtual Value value(const std::string& name) const = 0;
  virtual at::Tensor tensor(const std::string& name) const = 0;
  /// The names given to StateWriter::tensor() and shard().
  virtual std::vector<std::string> tensor_names() const = 0;

  /// The next three spare a rank from reading what it does not need, or what another has read.
  /// This one has the sizes, type and layout of tensor(), and perhaps no values.
  virtual at::Tensor outline(const std::string& name) const;
  /// `count` elements from `begin` on, in the order in which memory with `strides` has them.
  virtual at::Tensor elements(const std::string& name, at::IntArrayRef strides, std::int64_t begin,
                              std::int64_t count) const;
  using Visit = std::function<void(const std::string& name, const at::Tensor& tensor)>;
  /// Collective. Each of tensor_names() in turn, for ranks that all need all of them.
  virtual void visit_tensors(const Visit& visit) const;

  /// What this rank gave to StateWriter::own_value(). Nothing if the number of ranks has changed.
  virtual std::optional<Value> own_value(const std::string& name) const = 0;
  /// What each rank gave to it.
  virtual std::vector<Value> values_of_ranks(const std::string& name) const = 0;
};

/// Something that Checkpoints can track.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// Checkpoints::track() was given this object.
  virtual void on_track() {}

  /// Both are collective.
  virtual void save_state(StateWriter& writer) = 0;
  virtual void load_state(const StateReader& reader) = 0;

  // The rest serves a job with --min-ranks, and is not collective.

  /// Remembers, after each step, all that rewind() brings back: what changes outside an update.
  virtual void mark(std::int64_t /*step*/) {}
  virtual void rewind() {}

  /// Whether each rank has a part of the state alone. The next two then take the place of all the
  /// above: all ranks keep all parts, and deal them out when their number has changed.
  virtual bool has_own_part() const { return false; }
  virtual Value own_part() { return {}; }
  virtual void deal_parts(const std::vector<Value>& /*of_ranks*/) {}
};

}  // namespace allstep::detail
