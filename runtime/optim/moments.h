#pragma once

#include <allstep/detail/stateful.h>

#include <map>
#include <string>
#include <vector>

#include "runtime/optim/flat_state.h"

namespace allstep::detail {

/// The whole state of one parameter, in CPU memory.
struct ParameterState {
  at::Tensor parameter;
  std::int64_t steps = 0;
  std::map<std::string, at::Tensor> kinds;
};
using WholeState = std::vector<ParameterState>;

/// Shares only the parameters with `state`.
WholeState copy_of(WholeState state);

/// All that an optimizer keeps from one update to the next: each kind of state under its name in
/// torch.optim, and each parameter's count of steps.
class Moments {
 public:
  static constexpr const char* kMaster = "master_weight";

  Moments(const Group& group, const Parameters& parameters, bool master_weights);

  /// Collective if sharded. Moves the state to the exchange's layout, and drops that of parameters
  /// that have been replaced.
  void follow(const Exchange& exchange, const Call& call);

  /// Collective if sharded.
  FlatState& kind(std::string_view name, const Exchange& exchange, const Call& call);
  /// One float32, on the device, since only the device knows whether a step was skipped.
  const at::Tensor& steps(int parameter) const { return steps_[parameter]; }
  /// Counts a step of each, unless `found_inf` is defined and holds 1.
  void count_step(const std::vector<int>& parameters, const at::Tensor& found_inf);

  std::size_t bytes() const;

  /// The parameters that have any state. It is the same on all ranks, and needs no wait.
  std::vector<at::Tensor> owners() const;
  bool is_readable() const;
  /// Collective unless is_readable(). A copy, which is empty for a rank that does not `want` it.
  WholeState read(bool want, const Call& call) const;
  /// Never collective: the state is set aside until follow() finds its parameters in a bucket.
  void replace(WholeState state);

  StateDict state_dict(const Exchange& exchange);
  /// The parameters of which a checkpoint has state. They need buckets before load().
  std::vector<int> saved_parameters(const StateSource& source) const;
  void load(const Exchange& exchange, const StateSource& source);

 private:
  void follow_parameters();
  void place_what_is_aside(const Exchange& exchange, const Call& call);

  const Group& group_;
  const Parameters& parameters_;
  bool master_weights_;
  std::map<std::string, FlatState, std::less<>> kinds_;
  std::vector<at::Tensor> owners_;  ///< Whose state each index has.
  at::Tensor all_steps_;
  std::vector<at::Tensor> steps_;
  WholeState aside_;
};

}  // namespace allstep::detail
