// The two ways in which each rank updates only its part of each bucket.

#include <bit>
#include <limits>
#include <optional>

#include "runtime/reducer/exchange.h"
#include "runtime/reducer/weight_block.h"

namespace allstep::detail {
namespace {

/// The update works in a WeightBlock.
class Sharded : public Exchange {
 public:
  Sharded(Comm& group, Block gradients, Wire wire, std::optional<WeightBlock> weights)
      : Exchange(group, std::move(gradients), /*sharded=*/true, std::move(wire)),
        weight_block_(std::move(weights)) {
    if (weight_block_) point_at_weights();
  }

  bool restart(const std::vector<int>& carried, int /*source_rank*/) override {
    for (const int bucket : carried) {
      divide(bucket);
      const at::Tensor& all = block().bucket(bucket);
      const std::int64_t part = all.numel() / ranks();
      if (rank() > 0) all.narrow(0, 0, rank() * part).zero_();
      if (rank() + 1 < ranks()) all.slice(0, (rank() + 1) * part).zero_();
    }
    forget_divisor();
    return true;
  }

  void read(int parameter, const at::Tensor& whole) const override {
    for (int owner = 0; owner < ranks(); ++owner) {
      const Slice part = layout().slice_of(parameter, owner);
      whole.as_strided({part.count}, {1}, part.begin)
          .copy_(block().elements(parameter, part, block().peers()[owner]));
    }
    if (divisor().defined()) whole.div_(divisor());
  }

  void place_weights(const Parameters& parameters, const Call& call) override {
    weight_block(call).move_in(parameters);
  }

  // Whole buckets are shared, so a parameter that is not updated must be in its place too.
  void before_update(const Parameters& parameters, const std::vector<int>& /*updated*/,
                     const Call& call) override {
    WeightBlock& weights = weight_block(call);
    weights.copy_in(parameters, weights.move_in(parameters));
  }

  void after_update(const Parameters& parameters, const std::vector<int>& updated,
                    const Call& call) override {
    share_weights(call);
    weight_block(call).copy_out(parameters, updated);
    Exchange::after_update(parameters, updated, call);
  }

 protected:
  /// Collective. Gives all ranks each rank's part.
  virtual void share_weights(const Call& call) = 0;

  /// Collective the first time. A step may make its exchange while the activations fill the memory,
  /// so the block comes only when it is needed.
  WeightBlock& weight_block(const Call& call) {
    if (weight_block_) return *weight_block_;
    weight_block_.emplace(group(), block().shared_layout(), call);
    point_at_weights();
    return *weight_block_;
  }

 private:
  void point_at_weights() {
    for (const Layout::Bucket& bucket : layout().buckets()) {
      for (const int index : bucket.parameters) {
        mutable_weight(index) = weight_block_->block().elements(index, slice(index));
      }
    }
  }

  std::optional<WeightBlock> weight_block_;
};

/// A stage's buckets are gathered while the next stage is updated. The update's stream then waits
/// for all of them, so whatever reads a weight next finds the new one.
class ReduceScatter final : public Sharded {
 public:
  using Sharded::Sharded;

  void before_update(const Parameters& parameters, const std::vector<int>& updated,
                     const Call& call) override {
    gathers_.clear();
    Sharded::before_update(parameters, updated, call);
  }

  // Each stage is twice as long as the one before: the link starts early, with few more launches.
  int update_stage(int bucket) const override {
    return ranks() == 1 ? 0 : static_cast<int>(std::bit_width(static_cast<unsigned>(bucket)));
  }

  void after_stage(int stage, const Call& call) override {
    for (int bucket = static_cast<int>(gathers_.size());
         bucket < std::ssize(layout().buckets()) && update_stage(bucket) <= stage; ++bucket) {
      gathers_.push_back(
          group().tensors().all_gather(buffer(weight_block(call).block().bucket(bucket)), call));
    }
  }

 private:
  WorkPtr reduce(const Buffer& bucket, const Call& call) override {
    return group().tensors().reduce_scatter(bucket, ReduceOp::Sum, call);
  }

  void share_weights(const Call& call) override {
    after_stage(std::numeric_limits<int>::max(), call);
    for (const WorkPtr& work : std::exchange(gathers_, {})) group().join(work);
  }

  std::vector<WorkPtr> gathers_;
};

/// Partials stay where they are. One pass sums them, updates, and writes every rank's weights.
class InPlace final : public Sharded {
 public:
  InPlace(Comm& group, Block gradients, std::optional<WeightBlock> weights, const Call& call)
      : Sharded(group, std::move(gradients), {}, std::move(weights)) {
    weight_copies_ = weight_block(call).block().peers();
    std::swap(weight_copies_[0], weight_copies_[rank()]);
  }

  bool overlaps() const override { return false; }

  bool restart(const std::vector<int>& carried, int source_rank) override {
    if (summed_) {
      Sharded::restart(carried, source_rank);
    } else {
      for (const int bucket : carried) divide(bucket);
      forget_divisor();
    }
    summed_ = false;
    return true;
  }

  // Peers are about to write this rank's weights, so it must have finished reading them.
  void before_update(const Parameters& parameters, const std::vector<int>& updated,
                     const Call& call) override {
    Sharded::before_update(parameters, updated, call);
    group().wait(group().host().barrier(call.as("old weights")));
  }

  Offsets partials() const override { return summed_ ? Sharded::partials() : block().peers(); }
  Offsets weight_copies() const override { return weight_copies_; }

  at::Tensor norm(const std::vector<int>& present, const std::vector<at::Tensor>& others,
                  const Call& call) override {
    at::Tensor norm = Sharded::norm(present, others, call);
    summed_ = true;
    return norm;
  }

  void read(int parameter, const at::Tensor& whole) const override {
    if (summed_) return Sharded::read(parameter, whole);
    const at::Tensor flat = whole.as_strided({whole.numel()}, {1}).zero_();
    for (const std::ptrdiff_t peer : block().peers()) {
      flat.add_(block().elements(parameter, {0, whole.numel()}, peer));
    }
    if (divisor().defined()) whole.div_(divisor());
  }

 private:
  WorkPtr reduce(const Buffer& /*bucket*/, const Call& /*call*/) override { return nullptr; }

  void share_weights(const Call& call) override { group().wait(group().host().barrier(call)); }

  std::vector<std::ptrdiff_t> weight_copies_;
  bool summed_ = false;  ///< Whether measuring has put the sums in the ranks' own parts.
};

}  // namespace

std::shared_ptr<Exchange> make_sharded_exchange(Comm& group, Block gradients, Wire wire,
                                                std::optional<WeightBlock> weights,
                                                const Call& call) {
  if (wire.empty() && suits_simd(group, gradients.layout()) && !gradients.peers().empty()) {
    return std::make_shared<InPlace>(group, std::move(gradients), std::move(weights), call);
  }
  return std::make_shared<ReduceScatter>(group, std::move(gradients), std::move(wire),
                                         std::move(weights));
}

}  // namespace allstep::detail
