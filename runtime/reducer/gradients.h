#pragma once

#include <memory>
#include <vector>

#include "runtime/context/training_context.h"
#include "runtime/reducer/exchange.h"
#include "runtime/reducer/lazy_gradient.h"
#include "runtime/reducer/parameters.h"

namespace allstep::detail {

/// What one `.grad` amounts to, and who wrote it.
struct GradState {
  bool defined = false;
  bool in_bucket = false;   ///< It includes what the last step left.
  bool untouched = false;   ///< Nothing has been seen to write to what the last step left.
  bool is_summed = false;   ///< `extra` is the standalone gradient that the last step left.
  at::Tensor extra;         ///< What it holds besides, or undefined.
  bool is_partial = false;  ///< Another replica's backward left `extra`, so the ranks' add up.
  /// A gradient that the user set. It is not summed, so it must be equal on all ranks.
  at::Tensor external_grad;
};

/// What each parameter's `.grad` shows of the buckets, and what others have done to it since.
///
/// A gradient that is sparse, or whose parameter has no bucket, is standalone: an ordinary tensor,
/// of which each rank has the whole.
class Gradients {
 public:
  Gradients(const TrainingContext& context, const Parameters& parameters,
            LazyGradient::Raise raise);

  Exchange& exchange() const { return *exchange_; }
  const std::shared_ptr<Exchange>& shared_exchange() const { return exchange_; }
  /// What `.grad` still shows of the last exchange becomes a tensor of its own, if it can.
  void set_exchange(std::shared_ptr<Exchange> exchange);

  /// Hears of a gradient from a backward that is not this replica's. Returns whether it took it.
  bool intercept(int index, const at::Tensor& gradient);

  /// For each parameter. A tensor that has left `.grad`, but that the user keeps, gets memory of
  /// its own, which must happen before peers can start on their buckets.
  std::vector<GradState> inspect();
  /// Whether any of the inspected `grads` is not zero on this rank. It waits for the device.
  bool hold_values(const std::vector<GradState>& grads) const;
  /// Whether some `.grad` is still what publish() made it.
  bool shows_any() const;
  bool is_standalone(int index) const;
  struct Split {
    std::vector<int> bucketed;
    std::vector<int> standalone;
  };
  Split split(const std::vector<int>& indices) const;

  /// Leaves all `.grad` undefined, until the next publish().
  void withdraw();
  /// Keeps a withdrawn tensor from coming back, as if it had been cleared before.
  void abandon(int index);
  void publish(int index);
  void publish_standalone(int index, const at::Tensor& gradient);
  void divide_standalone(int index, const at::Tensor& divisor);
  /// Puts edits into the bucket. If sharded, all ranks must do so, and then meet.
  void adopt(int index, const GradState& state);
  /// Replaces each `.grad` with a lazy tensor that applies the exchange's divisor when it is read.
  /// False if the user holds on to one, which then cannot be replaced.
  bool make_lazy(const std::vector<int>& indices);
  /// Makes lazy gradients forget what they have read, after their buckets have changed.
  void refresh(const std::vector<int>& indices);
  void discard();

 private:
  enum class Source : std::uint8_t { None, OtherReplica, Unknown };

  struct Slot {
    c10::weak_intrusive_ptr<c10::StorageImpl> view{c10::intrusive_ptr<c10::StorageImpl>()};
    std::weak_ptr<LazyGradient> lazy;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> standalone{
        at::Tensor().getIntrusivePtr()};
    std::uint32_t version = 0;
    at::Tensor withdrawn;  ///< Goes back into `.grad`, as one process would keep the same tensor.
    Source outside = Source::None;
  };

  at::Tensor& grad(int index) const { return parameters_.tensor(index).mutable_grad(); }
  bool shows_view(int index) const;
  bool shows_standalone(int index) const;
  std::shared_ptr<LazyGradient> shown_lazy(int index) const;
  void show_lazy(int index);
  void release(int index);

  const TrainingContext& context_;
  const Parameters& parameters_;
  LazyGradient::Raise raise_;
  std::shared_ptr<Exchange> exchange_;
  std::vector<Slot> slots_;
};

}  // namespace allstep::detail
