// The two ways in which each rank updates only its part of each bucket.

#include <ATen/ops/_foreach_copy.h>
#include <c10/core/CPUAllocator.h>

#include <bit>
#include <limits>
#include <optional>

#include "runtime/reducer/exchange.h"

namespace allstep::detail {
namespace {

/// Whether moving a parameter's memory would leave nobody behind: no other tensor shares it, and
/// neither NumPy nor another process, which both make a storage's size fixed. On a device there is
/// no telling, since graphs and cuDNN keep bare addresses.
bool can_move(const at::Tensor& parameter) {
  const c10::Storage& storage = parameter.storage();
  const bool in_python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return parameter.is_cpu() && storage.resizable() && storage.use_count() == (in_python ? 2U : 1U);
}

/// The update works in a block of weights that is laid out like the gradients. A parameter lives
/// there if it can; any other is copied in before the update and out after it.
class Sharded : public Exchange {
 public:
  Sharded(GroupState& group, Block gradients, Wire wire = {})
      : Exchange(group, std::move(gradients), /*sharded=*/true, std::move(wire)) {}

  bool restart(const std::vector<int>& carried, int /*keeper*/) override {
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

  void before_update(const Parameters& parameters, const std::vector<int>& /*updated*/,
                     const Call& call) override {
    if (!block_of_weights_) make_block_of_weights(call);
    std::vector<at::Tensor> inside;
    std::vector<at::Tensor> outside;
    for (int index = 0; index < parameters.count(); ++index) {
      const at::Tensor& parameter = parameters.tensor(index);
      if (!layout().has(index) || lives_in_block(parameter, index)) continue;
      const at::Tensor& place = block_of_weights_->view(index);
      if (parameter.sizes() != place.sizes()) continue;  // Replaced, and so without a gradient.
      if (parameters.is_unchanged(index) && can_move(parameter)) {
        move_in(parameter, index);
      } else {
        inside.push_back(place);
        outside.push_back(parameter);
      }
    }
    if (!inside.empty()) at::_foreach_copy_(inside, outside);
  }

  void after_update(const Parameters& parameters, const std::vector<int>& updated,
                    const Call& call) override {
    share_weights(call);
    std::vector<at::Tensor> inside;
    std::vector<at::Tensor> outside;
    for (const int index : updated) {
      if (lives_in_block(parameters.tensor(index), index)) continue;
      inside.push_back(block_of_weights_->view(index));
      outside.push_back(parameters.tensor(index));
    }
    if (!inside.empty()) at::_foreach_copy_(outside, inside);
    Exchange::after_update(parameters, updated, call);
    if (block().device().is_cpu()) return;
    // Nothing lives there, and forward can use the memory.
    for (const int index : laid_out()) mutable_weight(index).reset();
    block_of_weights_.reset();
  }

 protected:
  /// Collective. Gives all ranks each rank's part.
  virtual void share_weights(const Call& call) = 0;

  const Block& block_of_weights() const { return *block_of_weights_; }

  void make_block_of_weights(const Call& call) {
    block_of_weights_.emplace(group(), block().shared_layout(), call);
    for (const int index : laid_out()) {
      mutable_weight(index) = block_of_weights_->elements(index, slice(index));
    }
  }

 private:
  std::vector<int> laid_out() const {
    std::vector<int> indices;
    for (const Layout::Bucket& bucket : layout().buckets()) {
      indices.insert(indices.end(), bucket.parameters.begin(), bucket.parameters.end());
    }
    return indices;
  }

  bool lives_in_block(const at::Tensor& parameter, int index) const {
    return parameter.const_data_ptr() == block_of_weights_->address(index) &&
           parameter.strides() == layout().shape(index).strides;
  }

  void move_in(const at::Tensor& parameter, int index) const {
    const at::Tensor place = block_of_weights_->new_view(index);
    c10::StorageImpl& storage = *place.storage().unsafeGetStorageImpl();
    storage.set_allocator(c10::GetCPUAllocator());
    storage.set_resizable(true);
    parameter.set_data(place.copy_(parameter));
  }

  std::optional<Block> block_of_weights_;
};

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
          group().tensors().all_gather(buffer(block_of_weights().bucket(bucket)), call));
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
  InPlace(GroupState& group, Block gradients, const Call& call)
      : Sharded(group, std::move(gradients)) {
    make_block_of_weights(call);
    weight_copies_ = block_of_weights().peers();
    std::swap(weight_copies_[0], weight_copies_[rank()]);
  }

  bool overlaps() const override { return false; }

  bool restart(const std::vector<int>& carried, int keeper) override {
    return !std::exchange(summed_, false) || Sharded::restart(carried, keeper);
  }

  // Peers are about to write this rank's weights, so it must have finished reading them.
  void before_update(const Parameters& parameters, const std::vector<int>& updated,
                     const Call& call) override {
    Sharded::before_update(parameters, updated, call);
    group().wait(group().host().barrier(call.as("old weights")));
  }

  Offsets partials() const override { return summed_ ? Sharded::partials() : block().peers(); }
  Offsets weight_copies() const override { return weight_copies_; }

  at::Tensor norm(const std::vector<int>& present, const Call& call) override {
    at::Tensor norm = Sharded::norm(present, call);
    summed_ = true;
    return norm;
  }

  void read(int parameter, const at::Tensor& whole) const override {
    if (summed_) return Sharded::read(parameter, whole);
    const at::Tensor flat = whole.as_strided({whole.numel()}, {1}).zero_();
    for (const std::ptrdiff_t peer : block().peers()) {
      flat.add_(block().elements(parameter, {0, whole.numel()}, peer));
    }
  }

 private:
  WorkPtr reduce(const Buffer& /*bucket*/, const Call& /*call*/) override { return nullptr; }

  void share_weights(const Call& call) override { group().wait(group().host().barrier(call)); }

  std::vector<std::ptrdiff_t> weight_copies_;
  bool summed_ = false;  ///< Whether measuring has put the sums in the ranks' own parts.
};

}  // namespace

std::shared_ptr<Exchange> make_sharded_exchange(GroupState& group, Block gradients, Wire wire,
                                                const Call& call) {
  if (wire.empty() && suits_simd(group, gradients.layout()) && !gradients.peers().empty()) {
    return std::make_shared<InPlace>(group, std::move(gradients), call);
  }
  return std::make_shared<ReduceScatter>(group, std::move(gradients), std::move(wire));
}

}  // namespace allstep::detail
