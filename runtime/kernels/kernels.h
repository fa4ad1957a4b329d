#pragma once

#include <ATen/core/Tensor.h>
#include <allstep/detail/update_rule.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

namespace allstep::detail {

/// Where the ranks' copies of an element lie, in bytes from this rank's.
using Offsets = std::span<const std::ptrdiff_t>;

/// A product, of which a part may be known on the device only.
struct Factor {
  double on_host = 1;
  at::Tensor on_device;
};

/// A gradient on its way into its bucket.
struct Transfer {
  at::Tensor gradient;
  at::Tensor target;
  bool add = false;
};

/// Elements of one parameter, as one-dimensional tensors.
struct Run {
  at::Tensor gradient;
  at::Tensor weight;
  at::Tensor master;                  ///< A half-precision weight's float32 copy, or undefined.
  std::array<at::Tensor, 2> moments;  ///< Undefined where the rule has none.
  at::Tensor steps;                   ///< One float32, which already counts this step.
};

/// Runs of one type that take the same kind of step.
struct UpdateBatch {
  UpdateRule rule;
  bool first = false;  ///< Whether the moments are new.
  std::vector<Run> runs;
};

/// What is the same for all batches of an update.
struct UpdatePass {
  Offsets partials;      ///< The gradient is their sum.
  Offsets weights;       ///< All get the new weight. This rank's is the first.
  at::Tensor divisor;    ///< Of the gradient, or undefined.
  at::Tensor found_inf;  ///< On a device: nothing changes if it holds 1. Or undefined.
};

/// An update in the form that fused operators take: a list for each kind of tensor.
struct FusedArguments {
  FusedArguments(const UpdateBatch& batch, const UpdatePass& pass);

  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> masters;
  std::array<std::vector<at::Tensor>, 2> moments;
  std::vector<at::Tensor> steps;
  std::optional<at::Tensor> divisor;  ///< In float32.
  std::optional<at::Tensor> found_inf;
};

/// The passes over gradients and weights that a step makes.
class Kernels {
 public:
  enum class Check : std::uint8_t { Finite, NotFinite, NotMade };

  virtual ~Kernels() = default;

  /// Whether a call costs more than its elements do, so that gradients should be stored together.
  virtual bool prefers_batches() const = 0;

  /// Writes or adds scale * gradient to each target. No target comes twice.
  virtual Check store(std::span<const Transfer> transfers, const Factor& scale) = 0;

  /// Replaces each run by the sum of its `partials`. Returns the sum of all squares, in float64.
  virtual at::Tensor measure(std::span<const at::Tensor> runs, Offsets partials) = 0;

  /// Whether update() can divide gradients of this type without loss.
  virtual bool divides(at::ScalarType type) const = 0;
  /// Whether update() then leaves the quotient in the gradient's place.
  virtual bool stores_quotient() const = 0;

  virtual void update(const UpdateBatch& batch, const UpdatePass& pass) = 0;
};

/// One pass each, over float32 and float64 in host memory.
std::unique_ptr<Kernels> simd_kernels(std::size_t model_bytes);

/// ATen's fused operators, for devices and half types. They reach no other rank's memory.
std::unique_ptr<Kernels> aten_kernels(at::Device device);

/// Whether both tensors have their elements in the same order in memory. `dense` has no gaps.
bool same_memory_order(const at::Tensor& dense, const at::Tensor& other);

/// `factor`, which has one element, as an operand beside `other`. CUDA would round one without
/// dimensions to the other's half type. With a dimension, the half tensor is widened instead.
at::Tensor unrounded(const at::Tensor& factor, const at::Tensor& other);

/// For a gradient that no batched or SIMD pass takes: a sparse one, or one in another order.
void store_alone(const Transfer& transfer, const Factor& scale);

}  // namespace allstep::detail
