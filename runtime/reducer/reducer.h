#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "runtime/reducer/autograd.h"
#include "runtime/reducer/buckets.h"
#include "runtime/reducer/gradients.h"
#include "runtime/reducer/loans.h"

namespace allstep::detail {

/// A gradient from outside that counts once, under its parameter's index.
using Claims = std::vector<std::pair<int, at::Tensor>>;

/// Takes gradients from backward into their buckets, and decides when each bucket leaves.
///
/// All ranks make the same calls, even if their graphs differ. So where the model has collectives
/// of its own, a bucket does not leave when it is full, but before an agreed one of them.
class Reducer {
 public:
  struct Settings {
    bool check_finite = false;
    /// If defined, the buckets hold the gradients times this, until they have been summed.
    at::Tensor loss_scale;
    int keeper = 0;  ///< The rank that contributes what all ranks have.
    Call call;       ///< Of the buckets' collectives.
  };

  /// What this rank knows when its buckets have been reduced.
  struct Outcome {
    Buckets buckets;
    std::vector<int> arrivals;  ///< When each parameter's gradient last came, from 1.
    Claims claims;              ///< Made within the step.
    /// After how many of the model's collectives each bucket was full, if any was later than
    /// planned.
    std::vector<std::int64_t> full_after;
  };

  /// `on_plain_gradient` hears of each backward that reaches a parameter and is no replica's.
  Reducer(GroupState& group, const Parameters& parameters, Gradients& gradients,
          std::function<void()> on_plain_gradient);

  /// Puts hooks on the parameters' accumulators, where there are none or autograd has made new
  /// ones.
  void watch_parameters();

  /// Starts a step from what `.grad` held, of which `previous` has what was in buckets.
  void open(Settings settings, const std::vector<Held>& held, Exchange& previous);
  /// Runs `backward`, whose gradients count `scale` times. With `may_send`, full buckets leave
  /// meanwhile, so it must be the step's last.
  void collect(const std::function<void()>& backward, const Factor& scale, bool may_send);
  /// Collective. Sends the buckets that are left, and joins all.
  Outcome finish();

  /// Collective. Plans when buckets leave beside the model's collectives, from the ranks' outcomes.
  void plan(const Outcome& outcome, const Call& call);

 private:
  bool offer(int index, const at::Tensor& gradient);
  void receive(int index, const at::Tensor& gradient);
  /// Where buckets stay until the update, and gradients go into them as they are.
  bool begin_loans(const Factor& scale);
  void send_what_is_due();
  /// Takes what has got into `.grad` within the step, past the hooks or from outside.
  void take_strays(bool from_backward);

  GroupState& group_;
  const Parameters& parameters_;
  Gradients& gradients_;
  std::function<void()> on_plain_gradient_;

  std::mutex mutex_;  ///< Autograd calls from threads of its own.
  int keeper_ = 0;
  std::optional<Outcome> step_;
  bool collecting_ = false;
  bool sending_ = false;
  Factor scale_;
  Factor outside_scale_;               ///< For gradients that did not come from the scaled loss.
  std::vector<std::uint8_t> awaited_;  ///< By parameter.
  std::vector<int> missing_;           ///< By bucket.
  int arrived_ = 0;
  std::int64_t collectives_ = 0;  ///< The model's, in this step's backward.
  std::vector<std::int64_t> due_after_;
  std::shared_ptr<const Layout> planned_for_;
  std::optional<Loans> loans_;
  std::weak_ptr<Exchange> loans_for_;
  bool lending_ = false;

  std::vector<std::unique_ptr<GradientHook>> hooks_;
};

}  // namespace allstep::detail
