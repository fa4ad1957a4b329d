// The only file that includes LibTorch's generated nodes, which are slow to compile.

#include "runtime/loss/nodes.h"

#include <ATen/ScalarOps.h>
#include <c10/util/Type.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "common/text.h"
#include "runtime/base/freed_tensors.h"

namespace allstep::detail {
namespace {

namespace made = torch::autograd::generated;
using torch::autograd::SavedVariable;

constexpr std::pair<Op, std::string_view> kOperators[] = {
    {Op::Add, "Add Sub Rsub"},
    {Op::Multiply, "Mul"},
    {Op::Divide, "Div"},
    {Op::Negate, "Neg"},
    {Op::Where, "Where"},
    {Op::Copy, "ToCopy Clone Alias View UnsafeView ReshapeAlias Squeeze Unsqueeze NanToNum"},
    {Op::Transpose, "T Transpose Permute"},
    {Op::Expand, "Expand Repeat"},
    {Op::Pick, "Select Slice Unbind Split SplitWithSizes"},
    {Op::Stack, "Stack"},
    {Op::Cat, "Cat"},
    {Op::Sum, "Sum Nansum"},
    {Op::Mean, "Mean"},
    {Op::Dot, "Dot"},
    {Op::Norm, "LinalgVectorNorm Norm"},
    {Op::Statistic, "Var Std VarMean StdMean Max Min Amax Amin Median Prod Logsumexp Dist"},
    {Op::Power, "Pow"},
    {Op::Loss,
     "NllLoss NllLoss2D MseLoss SmoothL1Loss HuberLoss BinaryCrossEntropy SoftMarginLoss "
     "BinaryCrossEntropyWithLogits MultiMarginLoss MultilabelMarginLoss"},
    {Op::Elementwise, "Maximum Minimum Atan2 Xlogy Logaddexp Lerp Addcmul Addcdiv"},
    {Op::Lookup,
     "Embedding EmbeddingBag Index IndexSelect Gather Take MaskedSelect MaskedFill NativeDropout "
     "CtcLoss CudnnCtcLoss"},
    {Op::Layer,
     "Addmm Mm Bmm Baddbmm Mv Addmv Linear Convolution NativeLayerNorm NativeGroupNorm "
     "NativeBatchNorm CudnnBatchNorm FusedRmsNorm CudnnRnn MkldnnRnnLayer"}};

struct NodeType {
  Op op = Op::Other;
  std::uint32_t id = 0;
};

std::string without_suffix(const std::string& name) {
  const std::size_t scope = name.rfind("::");
  const std::string own = scope == std::string::npos ? name : name.substr(scope + 2);
  return own.substr(0, own.find("Backward", 1));
}

NodeType classify(const torch::autograd::Node& node) {
  const std::string name = node.name();
  if (name == "torch::autograd::AccumulateGrad") return {Op::Leaf};
  if (name.starts_with("torch::autograd::Copy")) return {Op::Elementwise};
  if (name == kGatherNode) return {Op::Gather};
  if (!c10::demangle(typeid(node).name()).starts_with("torch::autograd::generated::")) {
    return {Op::Custom};
  }
  const std::string own = without_suffix(name);
  NodeType type{.id = static_cast<std::uint32_t>(stable_hash(own))};
  // Nodes of second derivatives, of nested tensors and of a rounded division have other fields.
  const bool is_plain = name.size() == own.size() + std::string_view("Backward0").size() &&
                        (own != "Div" || name.back() < '2');
  for (const auto& [op, names] : kOperators) {
    const Words words = split(names, " ");
    if (is_plain && std::ranges::find(words, own) != words.end()) type.op = op;
  }
  return type;
}

const NodeType& type_of(const GraphEdge& edge) {
  thread_local std::unordered_map<const std::type_info*, NodeType> known;
  const torch::autograd::Node& node = *edge.function;
  auto found = known.find(&typeid(node));
  if (found == known.end()) found = known.emplace(&typeid(node), classify(node)).first;
  return found->second;
}

template <typename Kind>
const Kind* as(const GraphEdge& edge) {
  const torch::autograd::Node& node = *edge.function;
  return typeid(node) == typeid(Kind) ? static_cast<const Kind*>(&node) : nullptr;
}

/// What `read` gives for the node if it is one of the kinds, or else `otherwise`.
template <typename... Kinds, typename Result, typename Read>
Result from_any(const GraphEdge& edge, Result otherwise, const Read& read) {
  static_cast<void>(
      ((as<Kinds>(edge) != nullptr && (otherwise = read(*as<Kinds>(edge)), true)) || ...));
  return otherwise;
}

at::Tensor unpack(const GraphEdge& edge, const SavedVariable& variable,
                  SavedTensors saved = SavedTensors::LeaveHooked) {
  if (variable.has_hooks() && saved == SavedTensors::LeaveHooked) throw HiddenFromReading();
  // Unpacking is slower, but says why a tensor is gone.
  at::Tensor raw = variable.get_raw_data().value_or(at::Tensor());
  if (is_freed(raw) && saved == SavedTensors::LeaveHooked) throw HiddenFromReading();
  return raw.defined() ? raw : variable.unpack(edge.function);
}

at::Tensor wrapped(const at::Scalar& number) { return at::native::wrapped_scalar_tensor(number); }

/// Autograd saves a negative dimension as it was given.
std::uint64_t dimension_bits(at::IntArrayRef dimensions, std::int64_t rank) {
  std::uint64_t bits = 0;
  for (const std::int64_t dimension : dimensions) {
    bits |= std::uint64_t{1} << ((dimension + rank) % std::max<std::int64_t>(rank, 1));
  }
  return dimensions.empty() ? (std::uint64_t{1} << rank) - 1 : bits;
}

std::vector<std::int64_t> reduced_list(const GraphEdge& edge) {
  std::vector<std::int64_t> dimensions;
  const std::uint64_t bits = reduced_dimensions(edge);
  for (std::int64_t dimension = 0; (bits >> dimension) != 0; ++dimension) {
    if ((bits >> dimension & 1) != 0) dimensions.push_back(dimension);
  }
  return dimensions;
}

/// The value of an operator that has saved its result, or all of its operands.
at::Tensor saved_value(const GraphEdge& edge) {
  const auto get = [&](const SavedVariable& variable) { return unpack(edge, variable); };
  if (const auto* n = as<made::NllLossBackward0>(edge)) {
    return at::nll_loss_symint(get(n->self_), get(n->target_), get(n->weight_), n->reduction,
                               n->ignore_index);
  }
  if (const auto* n = as<made::NllLoss2DBackward0>(edge)) {
    return at::nll_loss2d_symint(get(n->self_), get(n->target_), get(n->weight_), n->reduction,
                                 n->ignore_index);
  }
  if (const auto* n = as<made::MseLossBackward0>(edge)) {
    return at::mse_loss(get(n->self_), get(n->target_), n->reduction);
  }
  if (const auto* n = as<made::SmoothL1LossBackward0>(edge)) {
    return at::smooth_l1_loss(get(n->self_), get(n->target_), n->reduction, n->beta);
  }
  if (const auto* n = as<made::HuberLossBackward0>(edge)) {
    return at::huber_loss(get(n->self_), get(n->target_), n->reduction, n->delta);
  }
  if (const auto* n = as<made::SoftMarginLossBackward0>(edge)) {
    return at::soft_margin_loss(get(n->self_), get(n->target_), n->reduction);
  }
  if (const auto* n = as<made::BinaryCrossEntropyBackward0>(edge)) {
    return at::binary_cross_entropy(get(n->self_), get(n->target_), get(n->weight_), n->reduction);
  }
  if (const auto* n = as<made::BinaryCrossEntropyWithLogitsBackward0>(edge)) {
    return at::binary_cross_entropy_with_logits(get(n->self_), get(n->target_), get(n->weight_),
                                                get(n->pos_weight_), n->reduction);
  }
  if (const auto* n = as<made::MultiMarginLossBackward0>(edge)) {
    return at::multi_margin_loss(get(n->self_), get(n->target_), n->p, n->margin, get(n->weight_),
                                 n->reduction);
  }
  if (const auto* n = as<made::MultilabelMarginLossBackward0>(edge)) {
    return at::multilabel_margin_loss(get(n->self_), get(n->target_), n->reduction);
  }
  if (const auto* n = as<made::AbsBackward0>(edge)) return get(n->self_).abs();
  if (const auto* n = as<made::LogBackward0>(edge)) return get(n->self_).log();
  if (const auto* n = as<made::PowBackward0>(edge)) return get(n->self_).pow(n->exponent);
  if (const auto* n = as<made::ClampMinBackward0>(edge)) return get(n->self_).clamp_min(n->min);
  if (const auto* n = as<made::ClampBackward1>(edge)) return get(n->self_).clamp(n->min, n->max);
  if (const auto* n = as<made::SoftplusBackward0>(edge)) {
    return at::softplus(get(n->self_), n->beta, n->threshold);
  }
  if (const auto* n = as<made::LogSigmoidBackward0>(edge)) return at::log_sigmoid(get(n->self_));
  return from_any<made::ExpBackward0, made::SigmoidBackward0, made::TanhBackward0,
                  made::SqrtBackward0, made::ReluBackward0, made::SoftmaxBackward0,
                  made::LogSoftmaxBackward0, made::LinalgVectorNormBackward0, made::NormBackward1>(
      edge, at::Tensor(), [&](const auto& n) { return get(n.result_); });
}

/// A MaskedFill does not save what it fills in. That of label smoothing fills in 0.
bool is_smoothing(const GraphEdge& edge) {
  const GraphEdge& negated = input_of(edge);
  const GraphEdge* at = &input_of(input_of(negated));
  if (op_of(*at) == Op::Multiply) at = &input_of(*at);
  return op_of(negated) == Op::Negate && op_of(input_of(negated)) == Op::Sum &&
         as<made::LogSoftmaxBackward0>(*at) != nullptr;
}

/// The value of an operator with one operand that needs a gradient, given the value of that.
at::Tensor applied_to(const GraphEdge& edge, const at::Tensor& input) {
  const auto constant = [&] { return constant_of(edge, SavedTensors::LeaveHooked); };
  switch (op_of(edge)) {
    case Op::Multiply:
      return input * constant();
    case Op::Divide:
      return operands_of(edge)[0].is_valid() ? input / constant() : at::Tensor();
    case Op::Dot:
      return (input * constant()).sum();
    case Op::Add:
      return input * sign_of(edge, &input_of(edge) - operands_of(edge).data());
    case Op::Negate:
      return -input;
    case Op::Copy:
      return (as<made::NanToNumBackward0>(edge) ? input.nan_to_num() : input)
          .reshape(shape_of(edge));
    case Op::Sum:
      return (name_of(edge) == "Nansum" ? input.nan_to_num() : input)
          .sum(reduced_list(edge))
          .reshape(shape_of(edge));
    case Op::Mean:
      return input.mean(reduced_list(edge)).reshape(shape_of(edge));
    default:
      break;
  }
  if (const auto* n = as<made::MaskedFillBackward0>(edge); n != nullptr && is_smoothing(edge)) {
    return input.masked_fill(unpack(edge, n->mask_), 0);
  }
  if (const auto* n = as<made::SelectBackward0>(edge)) return input.select_symint(n->dim, n->index);
  if (const auto* n = as<made::GatherBackward0>(edge)) {
    return input.gather(n->dim, unpack(edge, n->index_));
  }
  if (const auto* n = as<made::IndexBackward0>(edge)) {
    c10::List<std::optional<at::Tensor>> indices;
    for (const SavedVariable& each : n->indices_) {
      const at::Tensor index = unpack(edge, each);
      indices.push_back(index.defined() ? std::optional(index) : std::nullopt);
    }
    return input.index(indices);
  }
  return {};
}

/// The value of an operator all of whose operands need a gradient.
at::Tensor joined_value(const GraphEdge& edge) {
  const auto both = [&](const auto& n) {
    return std::pair(unpack(edge, n.self_), unpack(edge, n.other_));
  };
  if (const auto* n = as<made::MulBackward0>(edge)) return both(*n).first * both(*n).second;
  if (const auto* n = as<made::DivBackward0>(edge)) return both(*n).first / both(*n).second;
  const Op op = op_of(edge);
  if (op != Op::Add && op != Op::Cat && op != Op::Stack) return {};
  std::vector<at::Tensor> parts;
  for (const GraphEdge& operand : operands_of(edge)) {
    if (!operand.is_valid()) continue;
    parts.push_back(value_of(operand));
    if (!parts.back().defined()) return {};
  }
  if (const auto* n = as<made::CatBackward0>(edge)) {
    const at::Tensor whole = at::cat(parts, n->dim);  // Operands without a gradient may be empty.
    return whole.sizes() == shape_of(edge) ? whole : at::Tensor();
  }
  if (parts.size() != operands_of(edge).size() || (op == Op::Add && parts.size() != 2)) return {};
  if (const auto* n = as<made::StackBackward0>(edge)) return at::stack(parts, n->dim);
  return parts[0] * sign_of(edge, 0) + parts[1] * sign_of(edge, 1);
}

}  // namespace

Op op_of(const GraphEdge& edge) { return type_of(edge).op; }
std::uint32_t id_of(const GraphEdge& edge) { return type_of(edge).id; }
std::string name_of(const GraphEdge& edge) { return without_suffix(edge.function->name()); }

std::span<const GraphEdge> operands_of(const GraphEdge& edge) {
  return edge.function->next_edges();
}

const GraphEdge& input_of(const GraphEdge& edge) {
  const auto operands = operands_of(edge);
  const auto found = std::ranges::find_if(operands, &GraphEdge::is_valid);
  return found == operands.end() ? edge : *found;
}

at::IntArrayRef shape_of(const GraphEdge& edge) {
  const auto& metadata = edge.function->input_metadata(edge.input_nr);
  if (metadata.is_nested_tensor()) throw HiddenFromReading();
  return c10::asIntArrayRefUnchecked(metadata.shape_as_dim_vector());
}

std::int64_t elements_of(const GraphEdge& edge) { return c10::multiply_integers(shape_of(edge)); }

const at::Tensor& tensor_of(const GraphEdge& edge) {
  return as<torch::autograd::AccumulateGrad>(edge)->variable;
}

double sign_of(const GraphEdge& edge, std::size_t operand) {
  if (const auto* n = as<made::AddBackward0>(edge)) return operand == 0 ? 1 : n->alpha.toDouble();
  if (const auto* n = as<made::SubBackward0>(edge)) return operand == 0 ? 1 : -n->alpha.toDouble();
  return from_any<made::RsubBackward0, made::RsubBackward1>(
      edge, 1.0, [&](const auto& n) { return operand == 0 ? -n.alpha.toDouble() : 1; });
}

at::Tensor constant_of(const GraphEdge& edge, SavedTensors saved) {
  const bool is_first = operands_of(edge)[0].is_valid();
  if (const auto* n = as<made::DotBackward0>(edge)) {
    return unpack(edge, is_first ? n->tensor_ : n->self_, saved);
  }
  if (const auto* n = as<made::WhereBackward0>(edge)) {
    const at::Tensor condition = unpack(edge, n->condition_, saved);
    return is_first ? condition : condition.logical_not();
  }
  const at::Tensor number = from_any<made::MulBackward1, made::DivBackward1>(
      edge, at::Tensor(), [](const auto& n) { return wrapped(n.other); });
  return from_any<made::MulBackward0, made::DivBackward0>(edge, number, [&](const auto& n) {
    return unpack(edge, is_first ? n.other_ : n.self_, saved);
  });
}

double exponent_of(const GraphEdge& edge) {
  if (const auto* n = as<made::PowBackward0>(edge)) return n->exponent.toDouble();
  if (const auto* n = as<made::LinalgVectorNormBackward0>(edge)) return n->ord.toDouble();
  if (const auto* n = as<made::NormBackward1>(edge); n != nullptr && n->p) return n->p->toDouble();
  return std::nan("");
}

bool is_along_rows(const GraphEdge& edge) {
  const auto rank = std::ssize(shape_of(op_of(edge) == Op::Pick ? input_of(edge) : edge));
  return from_any<made::SelectBackward0, made::SliceBackward0, made::UnbindBackward0,
                  made::SplitBackward0, made::SplitWithSizesBackward0, made::StackBackward0,
                  made::CatBackward0>(edge, false,
                                      [&](const auto& n) { return n.dim == 0 || n.dim == -rank; });
}

std::uint64_t reduced_dimensions(const GraphEdge& edge) {
  const auto rank = std::ssize(shape_of(input_of(edge)));
  if (shape_of(edge).empty()) return dimension_bits({}, rank);
  // The other statistics are taken to work within a sample if they leave a dimension.
  return from_any<made::SumBackward1, made::NansumBackward0, made::MeanBackward1,
                  made::LinalgVectorNormBackward0, made::VarBackward0, made::StdBackward0>(
      edge, std::uint64_t{0}, [&](const auto& n) {
        return dimension_bits(n.dim.list ? at::IntArrayRef(*n.dim.list) : at::IntArrayRef(), rank);
      });
}

std::int64_t reduction_of(const GraphEdge& edge) {
  return from_any<made::NllLossBackward0, made::MseLossBackward0, made::NllLoss2DBackward0,
                  made::BinaryCrossEntropyWithLogitsBackward0, made::BinaryCrossEntropyBackward0,
                  made::SmoothL1LossBackward0, made::HuberLossBackward0,
                  made::SoftMarginLossBackward0, made::MultiMarginLossBackward0,
                  made::MultilabelMarginLossBackward0>(edge, std::int64_t{at::Reduction::None},
                                                       [](const auto& n) { return n.reduction; });
}

std::int64_t items_of(const GraphEdge& edge) {
  const at::IntArrayRef shape = shape_of(input_of(edge));
  const bool has_classes = has_class_targets(edge) || as<made::MultiMarginLossBackward0>(edge) ||
                           as<made::MultilabelMarginLossBackward0>(edge);
  if (!has_classes) return c10::multiply_integers(shape);
  return shape.size() < 2 ? 1 : shape[0] * c10::multiply_integers(shape.slice(2));
}

bool has_class_targets(const GraphEdge& edge) {
  return as<made::NllLossBackward0>(edge) != nullptr ||
         as<made::NllLoss2DBackward0>(edge) != nullptr;
}

at::Tensor total_weight_of(const GraphEdge& edge, SavedTensors saved) {
  return from_any<made::NllLossBackward0, made::NllLoss2DBackward0>(
      edge, at::Tensor(), [&](const auto& n) { return unpack(edge, n.total_weight_, saved); });
}

at::Tensor mask_of(const GraphEdge& edge, SavedTensors saved) {
  if (const auto* n = as<made::MaskedFillBackward0>(edge)) {
    return unpack(edge, n->mask_, saved).logical_not();
  }
  if (op_of(edge) == Op::Multiply || op_of(edge) == Op::Where || op_of(edge) == Op::Dot) {
    const bool has_constant = !std::ranges::all_of(operands_of(edge), &GraphEdge::is_valid);
    return has_constant ? constant_of(edge, saved) : at::Tensor();
  }
  return from_any<made::NllLossBackward0, made::NllLoss2DBackward0>(
      edge, at::Tensor(), [&](const auto& n) {
        return unpack(edge, n.target_, saved).ne(n.ignore_index.expect_int());
      });
}

at::Tensor value_of(const GraphEdge& edge) {
  const Op op = op_of(edge);
  if (op == Op::Leaf) return is_freed(tensor_of(edge)) ? at::Tensor() : tensor_of(edge);
  if (at::Tensor saved = saved_value(edge); saved.defined()) return saved;
  if (op == Op::Cat || op == Op::Stack ||
      std::ranges::count_if(operands_of(edge), &GraphEdge::is_valid) != 1) {
    return joined_value(edge);
  }
  const bool hides_constant = op == Op::Add && !shape_of(edge).empty();
  if (hides_constant || op == Op::Layer || op == Op::Custom || op == Op::Other) return {};
  const at::Tensor input = value_of(input_of(edge));
  return input.defined() ? applied_to(edge, input) : input;
}

}  // namespace allstep::detail
