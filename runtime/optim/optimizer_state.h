#pragma once

#include <map>
#include <unordered_map>

#include "runtime/optim/rule.h"
#include "runtime/step/replica_state.h"

namespace allstep::detail {

/// An optimizer's moments, and the step that uses them.
///
/// When sharded, the weights move into a block laid out like the gradients, and each rank keeps the
/// moments of, and updates, its part of each bucket. On shared memory one pass sums the peers'
/// gradients, updates, and writes the weights of all ranks; otherwise an all-gather follows.
class OptimizerState {
 public:
  struct RuledParameters {
    const std::vector<at::Tensor>* parameters;
    UpdateRule rule;
  };
  using Groups = std::vector<RuledParameters>;

  /// Collective. `shard` unset: where that is the default.
  OptimizerState(std::shared_ptr<ReplicaState> replica, const Groups& groups,
                 std::optional<bool> shard, const Call& call);
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;
  ~OptimizerState();

  void step(const Groups& groups, const Call& call);
  bool sharded() const { return sharded_; }
  std::size_t bytes() const;

  void save(StateWriter& writer) const;
  void load(const StateReader& reader);

 private:
  struct Entry {
    std::int64_t steps = 0;
    Slice slice;
    std::map<std::string, at::Tensor, std::less<>> moments;
  };

  /// The group of each of the replica's parameters, or -1.
  std::vector<int> assign(const Groups& groups, const Call& call) const;
  /// Why this optimizer cannot be sharded, or "".
  std::string obstacle(const std::vector<int>& assigned) const;
  Slice slice_of(int index) const;
  void follow_layout(const Call& call);
  void keep_in_place(int index) const;
  std::array<at::Tensor, 2> advance(int index, const UpdateRule& rule);
  void update_natively(int index, const UpdateRule& rule);
  void share_weights(const Call& call);

  std::shared_ptr<ReplicaState> replica_;
  Gradients& gradients_;
  const Group& group_;
  std::unordered_map<const void*, int> indices_;
  bool sharded_ = false;
  std::optional<Block> weights_;  ///< If sharded.
  std::vector<Entry> entries_;
  std::int64_t replica_steps_seen_;
  std::vector<std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace allstep::detail
