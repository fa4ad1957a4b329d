#include "runtime/nn/stock_norms.h"

#include <ATen/ops/batch_norm_native.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "runtime/nn/batch_norm.h"

namespace allstep::detail {

/// The dispatcher belongs to the process, and so must this list. The kernel is registered only
/// while the list has a layer.
class StockNorm::Interception {
 public:
  static Interception& of_process() {
    // Never destroyed, since a replica may be static too.
    static auto* const interception = new Interception;
    return *interception;
  }

  void add(const StockNorm* layer) {
    const std::lock_guard lock(mutex_);
    layers_.push_back(layer);
    if (kernels_) return;
    kernels_.emplace(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
    using Key = c10::DispatchKey;
    // Inference mode passes over the autograd keys.
    for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradPrivateUse1, Key::CPU,
                          Key::CUDA, Key::PrivateUse1}) {
      kernels_->impl("batch_norm", torch::dispatch(key, TORCH_FN(kernel)));
    }
  }

  void remove(const StockNorm* layer) {
    const std::lock_guard lock(mutex_);
    std::erase(layers_, layer);
    if (layers_.empty()) kernels_.reset();
  }

 private:
  using MaybeTensor = std::optional<at::Tensor>;

  /// The latest replica has a layer that several have.
  const StockNorm* find(const at::Tensor& weight, const at::Tensor& running_mean) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(layers_.rbegin(), layers_.rend(), [&](const StockNorm* layer) {
      return layer->has(weight, running_mean);
    });
    return found == layers_.rend() ? nullptr : *found;
  }

  static at::Tensor kernel(const at::Tensor& input, const MaybeTensor& weight,
                           const MaybeTensor& bias, const MaybeTensor& mean,
                           const MaybeTensor& variance, bool training, double momentum, double eps,
                           bool cudnn_enabled) {
    const at::Tensor none;
    const StockNorm* layer =
        training ? of_process().find(weight.value_or(none), mean.value_or(none)) : nullptr;
    if (layer == nullptr || !layer->is_training_()) {
      return at::native::batch_norm(input, weight, bias, mean, variance, training, momentum, eps,
                                    cudnn_enabled);
    }
    return sync_batch_norm(layer->group_, input,
                           {layer->name_, weight.value_or(none), bias.value_or(none),
                            mean.value_or(none), variance.value_or(none), momentum, none, eps},
                           {});
  }

  std::mutex mutex_;
  std::vector<const StockNorm*> layers_;
  std::optional<torch::Library> kernels_;
};

StockNorm::StockNorm(Group group, std::string name, at::Tensor weight, at::Tensor running_mean,
                     std::function<bool()> is_training)
    : group_(std::move(group)),
      name_(std::move(name)),
      weight_(std::move(weight)),
      running_mean_(std::move(running_mean)),
      is_training_(std::move(is_training)) {
  Interception::of_process().add(this);
}

StockNorm::~StockNorm() { Interception::of_process().remove(this); }

bool StockNorm::has(const at::Tensor& weight, const at::Tensor& running_mean) const {
  return (weight.defined() && weight.is_same(weight_)) ||
         (running_mean.defined() && running_mean.is_same(running_mean_));
}

}  // namespace allstep::detail
