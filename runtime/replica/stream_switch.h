#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <thread>
#include <vector>

#include "runtime/data/samplers_in_use.h"
#include "runtime/replica/dropout_watch.h"

namespace allstep::detail {

class RngStreams;

/// Decides, for a group, when the default generators give each rank numbers of its own.
///
/// Training needs that, for dropout and noise. All else, such as a random split or a new layer,
/// needs one process's numbers. So the generators are left alone until training is seen to draw:
/// within a pass over allstep's sampler or loader, at the first dropout, or once anything has been
/// drawn for a step. After a pass, the ranks draw alike again.
class StreamSwitch {
 public:
  enum class Mode : std::uint8_t { Common, OwnInPass, Own };

  static StreamSwitch& of(Comm& group) { return group.attachments.get<StreamSwitch>(group); }
  explicit StreamSwitch(Comm& group);
  StreamSwitch(const StreamSwitch&) = delete;
  StreamSwitch& operator=(const StreamSwitch&) = delete;
  ~StreamSwitch() { loops_->on_pass = nullptr; }

  /// The streams of the replica that was made or has stepped last are the ones in use.
  void attach(RngStreams& streams);
  void detach(const RngStreams& streams);

  Mode mode() const { return mode_; }
  /// After a resume or a rollback. It leaves the generators to the caller.
  void restore(Mode mode);

  /// Whether the step that is open needs streams of each rank's own.
  bool has_drawn() const;
  /// Returns has_drawn(), which then holds for good.
  bool begin_micro_batch();
  /// Says that the step has seeded the generators, whether it will draw or not.
  void leave_common() { mode_ = mode_ == Mode::Common ? Mode::Own : mode_; }
  /// Whether the loop is within passes, all of which hand out fixed micro-batches.
  bool is_in_fixed_pass() const {
    return loops_->open_passes > 0 && loops_->open_fixed_passes == loops_->open_passes;
  }
  /// Returns whether the next step has streams of each rank's own.
  bool end_step(RngStreams& streams, bool any_rank_has_drawn);

 private:
  void on_pass(PassEvent event);
  void before_dropout();
  std::vector<at::Tensor> states() const;

  const at::Device device_;
  const std::shared_ptr<LoopActivity> loops_;
  RngStreams* streams_ = nullptr;
  std::thread::id thread_;  ///< A reader in another thread is ahead of the loop by any amount.
  Mode mode_ = Mode::Common;
  /// The generators when mode_ last became Common, or when it ceased to be. A step drops the
  /// latter.
  std::vector<at::Tensor> common_states_;
  at::Tensor state_at_first_dropout_;
  std::optional<DropoutWatch> watch_;  ///< Until the first step has ended.
};

}  // namespace allstep::detail
