#include <ATen/ops/full.h>

#include <vector>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/rule.h"
#include "runtime/kernels/simd.h"

namespace allstep::detail {
namespace {

Precision precision_of(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat ? Precision::Single : Precision::Double;
}

void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr() : nullptr;
}

Copies copies_of(const at::Tensor& tensor, Offsets offsets, std::vector<std::byte*>& copies) {
  copies.clear();
  auto* own = static_cast<std::byte*>(tensor.data_ptr());
  for (const std::ptrdiff_t offset : offsets) copies.push_back(own + offset);
  return copies;
}

class SimdKernels final : public Kernels {
 public:
  explicit SimdKernels(std::size_t model_bytes) : replace_(replacing(model_bytes)) {}

  bool prefers_batches() const override { return false; }

  Check store(std::span<const Transfer> transfers, const Factor& scale) override {
    bool finite = true;
    for (const auto& [gradient, target, add] : transfers) {
      at::Tensor source = gradient;
      if (!same_memory_order(target, gradient)) {
        source = target.new_empty_strided(target.sizes(), target.strides());
        store_alone({gradient, source}, {});
      }
      const Write write = add ? Write::Add : replace_;
      finite &= store_scaled(precision_of(target), source.const_data_ptr(), scale.on_host, write,
                             target.data_ptr(), target.numel());
    }
    return finite ? Check::Finite : Check::NotFinite;
  }

  at::Tensor measure(std::span<const at::Tensor> runs, Offsets partials) override {
    double total = 0;
    for (const at::Tensor& run : runs) {
      total += sum_and_square(precision_of(run), copies_of(run, partials, gradients_),
                              run.data_ptr(), run.numel());
    }
    return at::full({}, total, at::kDouble);
  }

  bool divides(at::ScalarType /*type*/) const override { return true; }
  bool stores_quotient() const override { return false; }

  void update(const UpdateBatch& batch, const UpdatePass& pass) override {
    const double scale = pass.divisor.defined() ? 1 / pass.divisor.item<double>() : 1;
    for (const Run& run : batch.runs) {
      const auto step = static_cast<std::int64_t>(*run.steps.const_data_ptr<float>());
      UpdateCoefficients update = update_at(batch.rule, step, batch.first, scale);
      update.to_peers = replace_;
      apply_update(precision_of(run.weight), update,
                   copies_of(run.gradient, pass.partials, gradients_),
                   copies_of(run.weight, pass.weights, weights_), data_or_null(run.moments[0]),
                   data_or_null(run.moments[1]), run.weight.numel());
    }
  }

 private:
  Write replace_;
  std::vector<std::byte*> gradients_;
  std::vector<std::byte*> weights_;
};

}  // namespace

std::unique_ptr<Kernels> simd_kernels(std::size_t model_bytes) {
  return std::make_unique<SimdKernels>(model_bytes);
}

}  // namespace allstep::detail
