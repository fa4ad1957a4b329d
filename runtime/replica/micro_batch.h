#pragma once

#include <allstep/replica.h>

#include <string_view>

#include "runtime/loss/term.h"

namespace allstep::detail {

/// What one call of backward() is given. No losses stand for skip().
struct MicroBatch {
  std::vector<LabelledLoss> losses;
  bool retain_graph = false;

  // Without a Declaration each micro-batch is a mean over the ranks by itself, and these count.
  bool last = true;
  /// Each given weight's total over all ranks. If no rank knows that, it takes a collective.
  std::optional<std::vector<double>> totals;

  /// Whether the losses' labels are names, so that a rank may lack some.
  bool is_named = false;
  /// Whether the weights may be compared with the graphs.
  bool checks_weights = true;
  /// The weight of all losses if their graphs leave it open.
  std::optional<double> fallback_weight;
};

MicroBatch micro_batch_of(const at::Tensor& loss);
MicroBatch micro_batch_of(const std::vector<Term>& terms);
MicroBatch micro_batch_of(const NamedTensors& losses);
std::int64_t label_of(std::string_view name);

/// What begin_step() is given. The step is then one mean over all of its micro-batches.
struct Declaration {
  /// What this rank's micro-batches will add up to, if that is known.
  std::optional<std::vector<double>> weights;
  int micro_batches = 0;
};

}  // namespace allstep::detail
