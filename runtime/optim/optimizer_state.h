#pragma once

#include <unordered_set>

#include "runtime/optim/moments.h"
#include "runtime/replica/replica_state.h"

namespace allstep::detail {

/// An optimizer's update. The exchange says what this rank updates, and where that lies.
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
  std::vector<at::Tensor> parameters_with_state() const { return moments_.owners(); }
  std::size_t bytes() const { return moments_.bytes(); }

  /// Collective if sharded.
  StateDict state_dict();
  void load_state_dict(const StateSource& source, Scope scope);

  /// Never collective. Throws if the other ranks' slices are out of reach.
  WholeState read_whole(const Call& call) const;
  /// Collective. Lets read_whole() work until the next step, on the ranks that `want` it to.
  void consolidate(bool want, const Call& call);
  /// Never collective. If sharded, the next step throws unless all ranks have loaded the same.
  void load_whole(WholeState state, const Call& call);

 private:
  /// The group of each of the replica's parameters, or -1.
  std::vector<int> assign(const Groups& groups, const Call& call);
  /// Each of these two says why the optimizer cannot be sharded, or returns "".
  std::string missing_parameter(const std::vector<int>& assigned) const;
  std::string overlap() const;
  /// Has the reducer make the sparse gradients dense that this optimizer cannot take, and no
  /// others.
  void ask_for_dense(const Groups& groups, const std::vector<int>& assigned);
  void require_current(const Call& call) const;
  Update::Settings settings_of(const Groups& groups, const std::vector<int>& assigned,
                               const Call& call) const;
  void update(const Groups& groups, const std::vector<int>& assigned,
              const std::vector<int>& updated, const Call& sharing);

  std::shared_ptr<ReplicaState> replica_;
  const Group& group_;
  const Parameters& parameters_;
  bool master_weights_;
  bool sharded_ = false;
  std::vector<int> made_dense_;
  Moments moments_;
  std::optional<WholeState> consolidated_;
  std::optional<std::uint64_t> loaded_;       ///< The fingerprint of what load_whole() took.
  std::unordered_set<const void*> accepted_;  ///< The model may drop one that a group still has.
  std::int64_t replica_steps_seen_;
};

}  // namespace allstep::detail
