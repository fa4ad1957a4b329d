#pragma once

#include <allstep/replica.h>

#include <deque>
#include <vector>

#include "runtime/base/exit_check.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/readback.h"

namespace allstep::detail {

/// Keeps gradients that are not finite from the weights, and finds the loss scale.
///
/// On CPUs a step's outcome is known when it closes. On a device it is a flag there, which holds
/// back the update and moves the scale, and which the host reads when it has long been written.
class GradScaler {
 public:
  /// The step that an outcome belongs to.
  struct Step {
    std::int64_t number = 0;  ///< From 1.
    bool had_samples = false;
    Call call;
  };

  GradScaler(const Group& group, const ReplicaOptions& options);
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;

  bool checks() const { return policy_ != NonFinite::Ignore; }
  bool skips() const { return policy_ == NonFinite::Skip; }

  /// What the loss, and then its gradients, are multiplied by.
  Factor scale() const;
  Factor inverse_scale() const;
  /// The present scale in float32, or undefined without loss scaling.
  at::Tensor copy_of_scale() const;

  /// Takes the ranks whose gradients were not finite, and throws if that stops the job.
  void record(const Step& step, std::vector<int> ranks, const std::string& parameter = "");
  /// Like record(), from a flag for each rank on the device.
  void record_later(const Step& step, const at::Tensor& not_finite);
  /// Reads what record_later() has left on the device, but for the latest `unread` steps.
  void catch_up(std::size_t unread = 0);

  /// Holds 1 on the device if the last step must not be applied, or is undefined. Unless the host
  /// has seen the step's sums end well, a failure of the group counts too.
  at::Tensor found_inf(bool sums_confirmed) const;

  /// As far as the host knows.
  const std::vector<int>& last_ranks() const { return last_ranks_; }
  double loss_scale() const { return loss_scale_; }
  std::int64_t skipped_steps() const { return skipped_steps_; }

  Value save() const;
  /// With what a checkpoint leaves out, for a process that goes on.
  Value save_all() const;
  void load(const Value& saved);
  /// After the group's ranks have changed.
  void on_reconfigure();

 private:
  void send_scale_to_device();
  std::string fault_in_unread_steps();

  const Group& group_;
  NonFinite policy_;
  std::optional<LossScaling> scaling_;
  double loss_scale_ = 1;
  std::int64_t finite_steps_ = 0;
  std::int64_t skipped_steps_ = 0;
  std::vector<int> last_ranks_;

  std::deque<std::pair<Step, Readback>> unread_;
  at::Tensor found_inf_;
  at::Tensor device_scale_;
  at::Tensor device_inverse_;
  at::Tensor device_finite_steps_;
  ExitCheck exit_check_{[this] { return fault_in_unread_steps(); }};
};

}  // namespace allstep::detail
