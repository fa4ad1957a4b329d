#pragma once

#include <memory>
#include <vector>

#include "runtime/comm/comm.h"
#include "runtime/reducer/parameters.h"

namespace allstep::detail {

/// The ranks' agreement on which parameters have buckets, and in what order.
///
/// It starts as the reverse of the model's order, and adapts once to the order in which gradients
/// arrive. Unfreezing or adding a parameter starts that over. Freezing one changes nothing.
///
/// A parameter loses its bucket once its gradient is sparse. If it then needs one after all, it
/// keeps that for good, so that a model whose steps differ is not laid out again and again.
class BucketOrder {
 public:
  BucketOrder(Comm& group, const Parameters& parameters, std::size_t bucket_bytes);

  /// The same pointer for as long as nothing changes.
  const std::shared_ptr<const Layout>& layout() const { return layout_; }
  /// Whether a parameter has been unfrozen on this rank that the layout does not cover.
  bool lacks_trainable() const;

  /// A layout of the same parameters in which none has a bucket.
  std::shared_ptr<const Layout> without_buckets() const;

  /// Collective, before the first layout. Those that any rank names start without a bucket.
  void expect_sparse(const std::vector<int>& indices, const Call& call);
  /// Hears whether a parameter's summed gradient was sparse. All ranks say the same.
  void notice_gradient(int index, bool is_sparse);
  /// Collective. Lays out the parameters as they are now, with those that any rank can train.
  void follow_parameters(const Call& call);
  /// Gives these a bucket too. All ranks name the same ones.
  void include(const std::vector<int>& indices);
  /// Collective. Takes the order of `arrivals` on rank `root`, unless that has been done.
  void adapt(const std::vector<int>& arrivals, int root, bool sharded, const Call& call);

  /// Sums over a bucket round differently in another layout, so a resumed job needs the same one.
  Value save() const;
  void load(const Value& saved);

 private:
  enum class Kind : std::uint8_t { Dense, Sparse, Mixed };

  /// Puts `first` at the front, ahead of all else that is in the order.
  std::vector<int> led_by(std::vector<int> first) const;
  std::shared_ptr<const Layout> plan(const std::vector<int>& order) const;
  void take(std::vector<int> order);

  Comm& group_;
  const Parameters& parameters_;
  std::size_t bucket_bytes_;
  std::vector<int> order_;
  std::vector<Kind> kinds_;  ///< What each parameter's gradients have been. Sparse has no bucket.
  bool adapted_ = false;
  std::shared_ptr<const Layout> layout_;
};

}  // namespace allstep::detail
