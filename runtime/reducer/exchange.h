#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/reducer/block.h"
#include "runtime/reducer/finite_flags.h"
#include "runtime/reducer/parameters.h"
#include "runtime/reducer/weight_block.h"
#include "runtime/reducer/wire.h"

namespace allstep::detail {

/// The way in which gradients travel between the ranks, and new weights back.
///
/// During backward its buckets hold partials: this rank's contributions. Once all have been sent,
/// the gradient of a parameter's slice() is the sum of the copies at partials(), over divisor().
///
///   way             send()           this rank updates   after_update()
///   all-reduce      all-reduce       everything          nothing
///   reduce-scatter  reduce-scatter   its slices          all-gather
///   in place        nothing          its slices          a barrier: it wrote to all ranks
class Exchange {
 public:
  /// Collective. With `to_place`, those weights move as in place_weights() before the buckets are
  /// made, so that their old memory is free by then.
  static std::shared_ptr<Exchange> make(Comm& group, std::shared_ptr<const Layout> layout,
                                        bool sharded, std::optional<at::ScalarType> wire,
                                        const Call& call, const Parameters* to_place = nullptr);

  Exchange(Comm& group, Block gradients, bool sharded, Wire wire = {});
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  const Block& block() const { return block_; }
  const Layout& layout() const { return block_.layout(); }
  Kernels& kernels() const { return *kernels_; }
  bool sharded() const { return sharded_; }

  /// Whether send() has work to do, which backward can hide.
  virtual bool overlaps() const { return true; }
  /// Collective. Null if there is nothing to wait for.
  WorkPtr send(int bucket, const Call& call);
  /// Once that has been joined.
  void arrive(int bucket) const;
  /// Starts the next step. What the `carried` buckets hold becomes partials that add up to the last
  /// gradient, with rank `source_rank` holding what all have. Returns whether this rank holds any.
  virtual bool restart(const std::vector<int>& carried, int source_rank) = 0;

  /// On a device, the flags that the last bucket carries. Unset if there is no bucket.
  const std::optional<FiniteFlags>& finite_flags() const { return finite_flags_; }

  /// What this rank updates of a parameter, and the place of its gradient.
  Slice slice(int parameter) const;
  const at::Tensor& gradient(int parameter) const { return slices_[parameter]; }
  virtual Offsets partials() const;

  /// Collective. The norm of the gradients of the `present` parameters, together with
  /// the `others`, of which each rank has the whole. In float64.
  virtual at::Tensor norm(const std::vector<int>& present, const std::vector<at::Tensor>& others,
                          const Call& call);

  /// What clipping and loss scaling have left for the update to divide the gradient by, or
  /// undefined.
  const at::Tensor& divisor() const { return divisor_; }
  bool can_defer_division() const;
  void divide_later(const at::Tensor& divisor);
  /// Does that division now.
  void divide();

  /// Whether this rank can get at whole gradients without a collective.
  bool is_readable() const { return !sharded_ || !block_.peers().empty(); }
  /// Copies one to a tensor in the parameter's memory order.
  virtual void read(int parameter, const at::Tensor& whole) const = 0;

  /// Collective if sharded. Moves the weights to where updates want them, before anything can bind
  /// their addresses.
  virtual void place_weights(const Parameters& /*parameters*/, const Call& /*call*/) {}
  /// Readies weight() for the parameters that are to be `updated`.
  virtual void before_update(const Parameters& parameters, const std::vector<int>& updated,
                             const Call& call) = 0;
  /// Where the update finds a slice's weights, and to which copies it writes them.
  const at::Tensor& weight(int parameter) const { return weights_[parameter]; }
  virtual Offsets weight_copies() const;
  /// The update goes in stages, each of consecutive buckets, so that weights can leave meanwhile.
  virtual int update_stage(int /*bucket*/) const { return 0; }
  /// Collective if sharded. Says that the stages up to this one are done.
  virtual void after_stage(int /*stage*/, const Call& /*call*/) {}
  /// Collective if sharded. Afterwards the parameters have their new weights.
  virtual void after_update(const Parameters& parameters, const std::vector<int>& updated,
                            const Call& call);

 protected:
  /// Collective. Starts on a bucket, or on its copy in the wire's type.
  virtual WorkPtr reduce(const Buffer& bucket, const Call& call) = 0;

  Comm& group() const { return group_; }
  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  Buffer buffer(const at::Tensor& bucket) const;
  /// This rank's equal part of a bucket.
  at::Tensor own_part(int bucket) const;
  void divide(int bucket) const;
  void forget_divisor() { divisor_.reset(); }
  at::Tensor& mutable_weight(int parameter) { return weights_[parameter]; }

 private:
  Comm& group_;  ///< A gradient that the user keeps may outlive it, so read() does without.
  int rank_;
  int ranks_;
  bool sharded_;
  Block block_;
  Wire wire_;
  std::unique_ptr<Kernels> kernels_;
  std::vector<at::Tensor> slices_;
  std::vector<at::Tensor> own_slices_;  ///< What this rank measures, sharded or not.
  std::vector<at::Tensor> weights_;
  at::Tensor divisor_;
  std::optional<FiniteFlags> finite_flags_;
};

/// Whether the SIMD kernels can do all the arithmetic of a step.
bool suits_simd(const Comm& group, const Layout& layout);

std::shared_ptr<Exchange> make_sharded_exchange(Comm& group, Block gradients, Wire wire,
                                                std::optional<WeightBlock> weights,
                                                const Call& call);

}  // namespace allstep::detail
