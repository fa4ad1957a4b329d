#pragma once

#include <allstep/detail/stateful.h>

#include <map>

namespace allstep::detail {

using TrackedObjects = std::vector<std::pair<std::string, Stateful*>>;

/// One object's state in this process's memory. Nothing here is collective, so the death of a rank
/// cannot leave a load half done.
class StateCopy final : public StateSource {
 public:
  /// Shares the tensors of `state`, which has nothing that is divided among the ranks.
  static Value as_value(const StateDict& state);

  StateCopy() = default;
  /// From as_value(), here or on a peer.
  StateCopy(const Value& state, std::int64_t step);
  /// From a dict of PerRank fields for each rank. `rank` is unset if their number has changed.
  StateCopy(std::vector<Value> of_ranks, std::optional<int> rank, std::int64_t step);

  /// Replaces the state by a copy of `state`, in the same memory where that fits.
  void copy(StateDict state, std::int64_t step);
  void load_into(Stateful& object, Scope scope) const;

 private:
  std::int64_t step() const override { return step_; }
  bool has(const std::string& field) const override { return fields_.contains(field); }
  Value get(const std::string& field) const override;
  std::optional<Value> own(const std::string& field) const override;
  std::vector<Value> of_all_ranks(const std::string& field) const override;
  std::vector<std::string> tensor_names() const override;
  at::Tensor tensor(const std::string& name) const override;

  std::int64_t step_ = 0;
  std::map<std::string, Value> fields_;
  std::map<std::string, at::Tensor> tensors_;
  std::function<void()> undo_;
  std::vector<Value> of_ranks_;
  std::optional<int> rank_;
};

}  // namespace allstep::detail
