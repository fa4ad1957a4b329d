#pragma once

#include <allstep/replica.h>

#include <exception>
#include <functional>
#include <string_view>

#include "runtime/loss/shares.h"

namespace allstep::detail {

/// What a caller learns of one micro-batch, without waiting for the end of its step.
struct MicroBatchReport {
  /// If it is set, it receives this rank's part of the micro-batch's global loss.
  std::optional<LossSum> own_part;
  /// Whether some rank's loss has a term that adds up over the ranks.
  bool has_sum = false;
};

/// What one call of backward() is given. No losses stand for skip().
struct MicroBatch {
  std::vector<LabelledLoss> losses;
  bool retain_graph = false;

  /// Counts only without a Declaration, where each micro-batch is a mean over the ranks by itself.
  bool last = true;
  MicroBatchReport* report = nullptr;

  /// Whether the losses' labels are names, so that a rank may lack some.
  bool is_named = false;
  /// Whether the weights may be compared with the graphs.
  bool checks_weights = true;
  /// The weight of all losses if their graphs leave it open.
  std::optional<double> fallback_weight;
  /// What forward has thrown. The step then fails on all ranks.
  std::exception_ptr failure;
};

MicroBatch micro_batch_of(const at::Tensor& loss);
MicroBatch micro_batch_of(const std::vector<Term>& terms);
MicroBatch micro_batch_of(const NamedTensors& losses);
std::int64_t label_of(std::string_view name);

/// All ranks throw it if their losses make no global one, as far as the step can tell.
class LossRefused : public Error {
 public:
  using Error::Error;
};

/// Stands for a failure that another attempt may cure. All ranks throw it if no rank has a worse.
struct RepeatStep : std::exception {};

/// What a step asks of forward_backward(), which seeds its micro-batches and can run it again.
class StepDriver {
 public:
  virtual ~StepDriver() = default;
  /// Whether a step that is refused will come again, with its terms counted ahead.
  virtual bool can_count_ahead() const = 0;
  /// Called while this rank's failure is being handled. Returns what stands for it, which is null
  /// if the step is to be repeated.
  virtual std::exception_ptr review_failure() = 0;
  /// Collective. Comes after the last micro-batch, whether the step has failed or not.
  virtual void before_close() = 0;
};

/// What begin_step() is given. The step is then one mean over all of its micro-batches.
struct Declaration {
  /// What this rank's micro-batches will add up to, if that is known.
  std::optional<std::vector<double>> weights;
  int micro_batches = 0;
  StepDriver* driver = nullptr;
};

}  // namespace allstep::detail
