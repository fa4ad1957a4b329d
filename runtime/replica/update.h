#pragma once

#include <allstep/replica.h>

#include <atomic>
#include <functional>

#include "runtime/base/exit_check.h"

namespace allstep::detail {

/// What happens to a replica's gradients between one step and the next: the user's edits, clipping,
/// and the update by one of allstep's optimizers or a stock one.
class Update {
 public:
  /// The latest of allstep's optimizers that was made for the replica.
  struct Optimizer {
    const void* identity = nullptr;
    bool sharded = false;
    std::vector<int> groups;  ///< For each parameter, or -1 if the optimizer lacks it.
  };

  /// A job that can lose a rank must be in agreement before the weights change.
  class Observer {
   public:
    virtual ~Observer() = default;
    /// Collective if `first` since the step. Comes at the last moment at which the weights are
    /// known to be unchanged.
    virtual void before_update(bool first, const Call& call) = 0;
    /// Waits for the device's collectives, and throws if one has failed.
    virtual void confirm_results() = 0;
  };

  explicit Update(ReplicaState& replica) : replica_(replica) {}

  Optimizer& optimizer() { return optimizer_; }
  void observe(Observer* observer) { observer_ = observer; }

  /// Whether any optimizer has ever announced an update.
  bool has_happened() const { return has_happened_; }
  /// Whether the next update will be announced. LibTorch's own optimizers never do that.
  bool is_announced() const { return has_happened_ || optimizer_.identity != nullptr; }
  /// Whether an optimizer has stepped since the last step.
  bool is_applied() const { return state_ == State::Applied; }
  /// How many updates have used the gradients of a step.
  std::int64_t count() const { return count_; }
  /// Whether allstep's optimizer has all trainable parameters, and so skips a step on the device.
  bool takes_found_inf() const;
  bool guards_stock_optimizer() const { return guards_stock_optimizer_; }

  /// A step has ended. Collective if there is an Observer.
  void notice_step(const Call& call);
  /// A backward that is no replica's has reached a parameter. Any thread may call this.
  void notice_local_gradient() { has_local_gradients_ = true; }
  /// The ranks have changed, and there are no gradients.
  void on_reconfigure(bool has_happened);

  /// Collective.
  at::Tensor clip(double max_norm, const Call& call);
  /// Collective if sharded. Divides the `present` gradients, or leaves that to the optimizer.
  void divide(const at::Tensor& divisor, const std::vector<int>& present, const Call& call);

  /// What a sharded optimizer's ranks must agree on. `explain` is collective, and throws.
  struct Settings {
    std::uint64_t digest = 0;
    std::function<void()> explain;
  };
  struct Ready {
    std::vector<int> present;  ///< The parameters that have a gradient.
    bool weights_were_written = false;
  };
  /// Before allstep's optimizer steps. Collective if sharded. `after_step` says whether a step has
  /// ended since that optimizer's last update.
  Ready begin(const Settings& settings, bool after_step, const Call& call);
  /// Holds 1 on the device if the update must change nothing, or is undefined.
  at::Tensor found_inf() const;
  void end();

  /// Before a stock optimizer steps. Collective if the ranks suspect their weights.
  void begin_stock(const Call& call);
  /// Keeps a stock optimizer from applying gradients that are not finite. One that
  /// `takes_found_inf` must be given the result, if it is defined. For any other this waits for the
  /// device.
  at::Tensor guard_stock(bool takes_found_inf);

 private:
  enum class State : std::uint8_t { NoGradients, Reduced, Applied };

  bool optimizer_has_all() const;
  bool optimizer_can_divide() const;
  /// Collective if sharded. Puts what the user has done to `.grad` into the buckets.
  Ready absorb_grad_edits(const Settings* settings, bool after_step, const Call& call);
  bool uses_local_gradients() const;
  void count_local_update(const Call& call);
  std::string forgotten_backward() const;
  void announce(const Call& call);

  ReplicaState& replica_;
  Optimizer optimizer_;
  Observer* observer_ = nullptr;
  State state_ = State::NoGradients;
  std::atomic<bool> has_local_gradients_ = false;  ///< Since the last step.
  bool has_happened_ = false;
  bool guards_stock_optimizer_ = false;
  std::int64_t count_ = 0;
  int local_updates_ = 0;           ///< In a row.
  std::string first_local_update_;  ///< Where it was called.
  at::Tensor one_;
  ExitCheck exit_check_{[this] { return forgotten_backward(); }};
};

}  // namespace allstep::detail
