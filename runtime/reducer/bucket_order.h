#pragma once

#include "runtime/reducer/reducer.h"

namespace allstep::detail {

/// The ranks' agreement on which parameters have buckets, and in what order.
///
/// It starts as the reverse of the model's order, and adapts once to the order in which gradients
/// arrive. Unfreezing a parameter starts that over. Freezing one changes nothing.
class BucketOrder {
 public:
  /// Collective. Lays out the parameters that are trainable on any rank.
  BucketOrder(GroupState& group, Gradients& gradients, const Call& call);

  /// Collective. Adds the parameters that any rank has unfrozen.
  void add_trainable(const Call& call);
  /// Collective. Takes the arrival order of rank `root`, unless that has been done.
  void adapt(const Reducer& reducer, int root, const Call& call);
  /// Collective. Moves the gradients to a new layout if one has been agreed.
  void apply(const Call& call);

  /// Sums over a bucket round differently in another layout, so a resumed job needs the same one.
  Value save() const;
  void load(const Value& saved);

 private:
  /// Puts `first` at the front, ahead of all else that has a bucket.
  std::vector<int> led_by(std::vector<int> first) const;

  GroupState& group_;
  Gradients& gradients_;
  std::vector<int> order_;
  bool adapted_ = false;
  std::shared_ptr<const Layout> next_layout_;
};

}  // namespace allstep::detail
