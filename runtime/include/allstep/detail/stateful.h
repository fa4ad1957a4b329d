#pragma once

// The one protocol by which state is saved, passed to a rank that joins, and rolled back.

#include <allstep/group.h>
#include <allstep/value.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace allstep::detail {

enum class Scope : std::uint8_t {
  /// All of the state, for a checkpoint. All ranks ask together, so collectives may be called.
  Checkpoint,
  /// All of the state that the ranks have alike, as one rank alone sees it.
  Copy,
  /// Only what changes outside the optimizer's step, after each step of a job with --min-ranks. An
  /// object gives either PerRank fields alone here, or none.
  Rollback,
};

enum class Placement : std::uint8_t {
  Replicated,  ///< The same on all ranks, which may share the work of writing it.
  FirstRank,   ///< It may differ between the ranks, and rank 0's is kept.
  Sharded,     ///< A tensor of which each rank has some elements.
  PerRank,     ///< A field of which each rank has its own, and all are kept.
};

/// Where a shard's elements lie in the whole tensor: from `begin` on, in memory order.
struct ShardInfo {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::int64_t begin = 0;
};

struct StateEntry {
  std::string key;
  Value value;
  Placement placement = Placement::Replicated;
  ShardInfo shard;
};

/// An object's state. Its tensors are the object's own, and whoever keeps them copies them.
struct StateDict {
  std::vector<StateEntry> fields;
  /// Named apart from the fields, since a user's names are among them.
  std::vector<StateEntry> tensors;
  /// For Scope::Rollback: brings back state that is no Value.
  std::function<void()> undo;
};

/// Gives back a StateDict, with shards joined, in CPU memory that the caller must copy.
class StateSource {
 public:
  virtual ~StateSource() = default;

  /// The number given to Checkpoints' save() or commit().
  virtual std::int64_t step() const = 0;

  virtual bool has(const std::string& field) const = 0;
  virtual Value get(const std::string& field) const = 0;
  /// This rank's PerRank field. Nothing if the number of ranks has changed.
  virtual std::optional<Value> own(const std::string& field) const = 0;
  virtual std::vector<Value> of_all_ranks(const std::string& field) const = 0;

  virtual std::vector<std::string> tensor_names() const = 0;
  virtual at::Tensor tensor(const std::string& name) const = 0;

  // A source may spare a rank from reading what it does not need, or what another has read.

  /// Has the sizes, type and layout of tensor(), and perhaps no values.
  virtual at::Tensor outline(const std::string& name) const { return tensor(name); }
  /// `count` elements from `begin` on, in the order in which memory with `strides` has them.
  virtual at::Tensor slice(const std::string& name, at::IntArrayRef strides, std::int64_t begin,
                           std::int64_t count) const;
  using Visit = std::function<void(const std::string& name, const at::Tensor& tensor)>;
  /// Each of tensor_names() in turn. Collective for Scope::Checkpoint.
  virtual void visit_tensors(const Visit& visit) const;
};

/// Something that Checkpoints can track.
class Stateful {
 public:
  virtual ~Stateful() = default;

  /// Checkpoints has begun to track the object.
  virtual void on_track() {}
  virtual StateDict state_dict(Scope scope) = 0;
  virtual void load_state_dict(const StateSource& source, Scope scope) = 0;
};

}  // namespace allstep::detail
