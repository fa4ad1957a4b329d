#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>
#include <span>
#include <string>

// What a node of autograd's graph tells about the operator that made it. An edge stands for the
// tensor that the node's operator returned.
namespace allstep::detail {

using GraphEdge = torch::autograd::Edge;

/// The name that a node of gather_with_grad() gives itself.
inline constexpr const char* kGatherNode = "allstep::GatherBackward";

enum class Op : std::uint8_t {
  Leaf,
  Gather,
  Add,  ///< Also a subtraction.
  Multiply,
  Divide,
  Negate,
  Where,
  Copy,       ///< Keeps the elements in their order: a cast, a clone or another shape.
  Transpose,  ///< Keeps the elements in another order.
  Expand,
  Pick,  ///< A part along one dimension.
  Stack,
  Cat,
  Sum,
  Mean,
  Dot,
  Norm,
  Statistic,  ///< Any other reduction that is not linear.
  Power,
  Loss,         ///< One of torch's that has a `reduction`.
  Elementwise,  ///< Of two operands, and not linear.
  Lookup,       ///< Takes indices or a mask, which have no edge.
  Layer,        ///< A matrix product, a convolution or a normalisation.
  Custom,       ///< A custom function, or a compiled graph.
  Other,
};

Op op_of(const GraphEdge& edge);
/// As in "MseLoss".
std::string name_of(const GraphEdge& edge);
/// Equal for the same operator in all processes.
std::uint32_t id_of(const GraphEdge& edge);

/// The operator's operands. One that needs no gradient has an edge that is not valid.
std::span<const GraphEdge> operands_of(const GraphEdge& edge);
/// The first operand that needs a gradient.
const GraphEdge& input_of(const GraphEdge& edge);
at::IntArrayRef shape_of(const GraphEdge& edge);
std::int64_t elements_of(const GraphEdge& edge);

/// Thrown for the shape of a nested tensor, and for a tensor that SavedTensors keeps packed.
struct HiddenFromReading {};
/// Unpacking what activation checkpointing has saved runs a part of forward again.
enum class SavedTensors : std::uint8_t { Unpack, LeaveHooked };

/// Of a Leaf.
const at::Tensor& tensor_of(const GraphEdge& edge);
/// Of an Add: the factor of an operand, such as -1 for what is subtracted.
double sign_of(const GraphEdge& edge, std::size_t operand);
/// Of a Multiply, Divide, Dot or Where with one operand that needs a gradient: the other number,
/// or the condition under which that operand is taken. A plain number is a wrapped tensor.
at::Tensor constant_of(const GraphEdge& edge, SavedTensors saved);
/// Of a Power or Norm. NaN if it is a tensor.
double exponent_of(const GraphEdge& edge);
/// Of a Pick, Stack or Cat: whether it works along dimension 0.
bool is_along_rows(const GraphEdge& edge);
/// Of a Sum, Mean, Norm or Statistic: a bit for each dimension that it removes.
std::uint64_t reduced_dimensions(const GraphEdge& edge);

/// Of a Loss: an at::Reduction.
std::int64_t reduction_of(const GraphEdge& edge);
/// Of a Loss: how many things its mean is over, unless total_weight_of() knows better.
std::int64_t items_of(const GraphEdge& edge);
bool has_class_targets(const GraphEdge& edge);
/// Of a Loss with class targets and a reduction: the weight of those that it does not ignore.
at::Tensor total_weight_of(const GraphEdge& edge, SavedTensors saved);
/// Which elements a mask, a condition or ignored targets leave in the tensor. Undefined if its
/// operator has none of them.
at::Tensor mask_of(const GraphEdge& edge, SavedTensors saved);

/// The tensor itself, computed again from what the nodes have saved for backward. Undefined if
/// they have not saved enough. Call it without gradients and autocast. It leaves hooked tensors,
/// and takes a constant that was added to a single number for 0, as in sum().
at::Tensor value_of(const GraphEdge& edge);

}  // namespace allstep::detail
