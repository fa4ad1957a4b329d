#include "runtime/loss/subgraph.h"

#include <ATen/core/Reduction.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

namespace allstep::detail {
namespace {

/// No penalty is this many operators on whole tensors deep, and no gather so far from its loss.
constexpr int kDeepestOrigin = 64;
constexpr std::size_t kLongestApproach = 96;

bool is_reduction(const GraphEdge& edge, Op op) {
  return op == Op::Sum || op == Op::Mean || op == Op::Norm || op == Op::Statistic ||
         (op == Op::Loss && reduction_of(edge) != at::Reduction::None);
}

std::optional<int> parameter_at(const GraphEdge& edge, const ReadOptions& options) {
  const GraphEdge* at = &edge;
  while (op_of(*at) == Op::Copy || op_of(*at) == Op::Transpose) at = &input_of(*at);
  return op_of(*at) == Op::Leaf ? options.find_parameter(tensor_of(*at)) : std::nullopt;
}

}  // namespace

const GraphEdge& before_copies(const GraphEdge& edge) {
  const GraphEdge* at = &edge;
  while (op_of(*at) == Op::Copy) at = &input_of(*at);
  return *at;
}

bool reduces_rows(const GraphEdge& edge) {
  if (!is_reduction(edge, op_of(edge)) || (reduced_dimensions(edge) & 1) == 0) return false;
  const GraphEdge& input = before_copies(input_of(edge));
  return shape_of(edge).empty() || op_of(input) != Op::Stack || !is_along_rows(input);
}

Origin OriginFinder::of_constants(const GraphEdge& edge, Op op) const {
  if (op == Op::Lookup) return Origin::Samples;
  const at::IntArrayRef shape = shape_of(edge);
  const at::IntArrayRef input = shape_of(input_of(edge));
  if (op == Op::Expand) {
    const bool keeps_rows = shape.size() == input.size() && (shape.empty() || shape[0] == input[0]);
    return keeps_rows ? Origin::Parameters : Origin::Samples;
  }
  if (op == Op::Loss && has_class_targets(edge)) return Origin::Samples;
  if (std::ranges::all_of(operands_of(edge), &GraphEdge::is_valid)) return Origin::Parameters;
  if (op == Op::Loss) return Origin::Anchored;
  const bool is_elementwise = op == Op::Add || op == Op::Multiply || op == Op::Divide ||
                              op == Op::Where || op == Op::Elementwise;
  if (!is_elementwise || shape != input) return Origin::Samples;
  if (shape.empty()) return Origin::Parameters;
  if (op != Op::Multiply && op != Op::Divide) return Origin::Anchored;
  const at::Tensor constant = constant_of(edge, options_.saved);
  if (constant.dim() == 0) return Origin::Parameters;
  return constant.numel() == 1 ? Origin::Samples : Origin::Anchored;  // One is a share of one.
}

Origin OriginFinder::find(const GraphEdge& edge, int depth) {
  const Op op = op_of(edge);
  if (op == Op::Leaf) {
    return options_.find_parameter(tensor_of(edge)) ? Origin::Parameters : Origin::Samples;
  }
  if (op == Op::Gather) return Origin::Gathered;
  if (depth > kDeepestOrigin) return Origin::Samples;
  const Origin own = of_constants(edge, op);
  if (own == Origin::Samples && !options_.has_gathers) return own;

  const bool forks = std::ranges::count_if(operands_of(edge), &GraphEdge::is_valid) > 1;
  if (const auto known = forks_.find(edge.function.get()); known != forks_.end()) {
    return known->second;
  }
  const int next_depth = shape_of(edge).empty() ? depth : depth + 1;
  Origin below = Origin::Parameters;
  for (const GraphEdge& operand : operands_of(edge)) {
    if (operand.is_valid() && below != Origin::Samples) {
      below = std::max(below, find(operand, next_depth));
    }
  }
  // The targets of gathered values have been gathered too.
  const Origin origin = below == Origin::Gathered ? below : std::max(below, own);
  if (forks && (origin != Origin::Samples || depth == 0)) forks_[edge.function.get()] = origin;
  return origin;
}

Approach approach_to(const GraphEdge& reduction, OriginFinder& origins,
                     const ReadOptions& options) {
  Approach approach;
  c10::SmallVector<const GraphEdge*, 16> pending{&reduction};
  c10::SmallVector<const void*, 16> seen;
  for (std::size_t next = 0; next < pending.size() && next < kLongestApproach; ++next) {
    const GraphEdge& edge = *pending[next];
    if (std::ranges::find(seen, edge.function.get()) != seen.end()) continue;
    seen.push_back(edge.function.get());
    const Op op = op_of(edge);
    const bool changes_shape =
        op == Op::Copy || op == Op::Transpose || op == Op::Cat || op == Op::Stack;
    if (next > 0 && approach.first_operator == 0 && !changes_shape) {
      approach.first_operator = op == Op::Pick || op == Op::Lookup ? 1 : id_of(edge);
    }
    if (op == Op::Pick && is_along_rows(edge)) approach.picks_rows = true;
    if (next > 0 && !approach.statistic.is_valid() && reduces_rows(edge) &&
        origins.of(edge) == Origin::Samples) {
      const std::uint64_t reduced = reduced_dimensions(edge);
      approach.statistic = edge;
      // Dimensions 0, 2 and 3 leave a figure for each channel.
      approach.statistic_is_surely_of_batch = (reduced & 2) == 0 && reduced > 1;
    }

    const bool ends = op == Op::Layer || op == Op::Custom || op == Op::Gather;
    for (const GraphEdge& operand : operands_of(edge)) {
      if (!operand.is_valid()) continue;
      if (const std::optional<int> index = parameter_at(operand, options)) {
        if (approach.parameter < 0) approach.parameter = *index;
      } else if (!ends) {
        pending.push_back(&operand);
      }
    }
    if (ends && approach.last_layer == nullptr) approach.last_layer = edge.function.get();
  }
  return approach;
}

}  // namespace allstep::detail
