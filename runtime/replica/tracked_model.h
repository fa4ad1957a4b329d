#pragma once

#include <allstep/replica.h>

#include "runtime/context/sharded_parameters.h"
#include "runtime/reducer/parameters.h"
#include "runtime/replica/model_state.h"

namespace allstep::detail {

/// A replica's module, as all ranks have agreed on it. The user may change it between steps.
class TrackedModel {
 public:
  /// Collective. Gives all ranks rank 0's parameters and buffers.
  TrackedModel(const Group& group, Model model, const Call& call);

  const Model& module() const { return model_; }
  const Parameters& parameters() const { return parameters_; }
  /// Null unless FSDP2 has some of the module's parameters, which parameters() then lacks.
  ShardedParameters* sharded() const { return model_.sharded.get(); }
  /// The name and the number of elements of each distinct parameter, sharded or not.
  std::vector<std::pair<std::string, std::int64_t>> sizes() const;
  /// The module's distinct parameters as they are now, which the ranks may not have agreed on yet.
  std::vector<at::Tensor> current_parameters();

  /// Whether a parameter has been added, replaced, renamed or converted on this rank.
  bool has_changed();
  /// Collective. Agrees on the changed module, and returns the indices whose tensor is another.
  std::vector<int> sync_parameters(const Call& call);
  /// Collective. Gives rank 0's values to those of `indices` that are new on all ranks.
  void broadcast_new(const std::vector<int>& indices, const Call& call) const;

  /// Holds for the saves that follow.
  void leave_out(LeftOut parameters) { left_out_ = std::move(parameters); }
  StateDict state_dict(Scope scope) const;
  void load_state_dict(const StateSource& source, Scope scope) const;

 private:
  NamedTensors saved_buffers() const;

  const Group& group_;
  Model model_;
  Parameters parameters_;
  std::optional<NamedTensors> changed_parameters_;  ///< Until all ranks have taken them.
  BufferShapes first_buffer_shapes_;
  LeftOut left_out_;
};

}  // namespace allstep::detail
