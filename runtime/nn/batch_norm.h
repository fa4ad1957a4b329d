#pragma once

#include <allstep/replica.h>

#include <optional>
#include <string>
#include <string_view>

#include "runtime/nn/norm_meetings.h"

namespace allstep::detail {

/// A batch norm layer. Any of its tensors may be undefined.
struct NormLayer {
  /// Ranks whose layers have different names get a MismatchError.
  std::string name;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  /// Unset: the running statistics are the plain average of `batches_tracked` batches.
  std::optional<double> momentum;
  at::Tensor batches_tracked;
  double eps = 0;
};

/// Collective. torch::batch_norm() in training mode, over all ranks.
at::Tensor sync_batch_norm(const Group& group, const at::Tensor& input, const NormLayer& layer,
                           const Call& call);

/// Collective. Attends the other ranks' sync_batch_norm(), or its backward, without samples. This
/// rank's `layer` gets the running statistics that theirs do.
void serve_batch_norm(const Group& group, const NormRequest& request, const SyncedLayer& layer,
                      const Call& call);

/// Whether the buffer with this name is one in which a norm layer sums up the batches so far.
bool is_running_statistic(std::string_view name);

/// A name for a new layer, which serves until a Replica gives it a better one.
std::string name_new_layer(const Group& group);

}  // namespace allstep::detail
