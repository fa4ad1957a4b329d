#pragma once

#include <allstep/detail/stateful.h>

#include <map>
#include <string>
#include <vector>

#include "runtime/optim/flat_state.h"

namespace allstep::detail {

/// All that an optimizer keeps from one update to the next: each kind of state under its name in
/// torch.optim, and each parameter's count of steps.
class Moments {
 public:
  static constexpr const char* kMaster = "master_weight";

  Moments(const Group& group, const Parameters& parameters, bool master_weights);

  /// Collective if sharded. Moves the state to the exchange's layout, and drops that of parameters
  /// that have been replaced.
  void follow(const Exchange& exchange, const Call& call);

  FlatState& kind(std::string_view name, const Exchange& exchange);
  /// One float32, on the device, since only the device knows whether a step was skipped.
  const at::Tensor& steps(int parameter) const { return steps_[parameter]; }
  /// Counts a step of each, unless `gate` is defined and holds 1.
  void count_step(const std::vector<int>& parameters, const at::Tensor& gate);

  std::size_t bytes() const;

  void save(const Exchange& exchange, StateWriter& writer);
  /// The parameters of which a checkpoint has state. They need buckets before load().
  std::vector<int> saved_parameters(const StateReader& reader) const;
  void load(const Exchange& exchange, const StateReader& reader);

 private:
  void follow_parameters();

  const Group& group_;
  const Parameters& parameters_;
  bool master_weights_;
  std::map<std::string, FlatState, std::less<>> kinds_;
  std::vector<at::Tensor> owners_;  ///< Whose state each index has.
  at::Tensor all_steps_;
  std::vector<at::Tensor> steps_;
};

}  // namespace allstep::detail
