// A loss's graph in words, for errors.

#include <ATen/core/Reduction.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/loss/reading.h"

namespace allstep::detail {
namespace {

constexpr int kMostNodesShown = 48;

class ExpressionWriter {
 public:
  explicit ExpressionWriter(const ReadOptions& options) : options_(options), origins_(options) {}

  std::string write(const GraphEdge& edge) {
    if (++shown_ > kMostNodesShown) return "...";
    const Op op = op_of(edge);
    const auto operands = operands_of(edge);
    if (op == Op::Copy) return write(input_of(edge));
    if (op == Op::Negate) return concat("-", operand(edge, 0));
    if ((op == Op::Multiply || op == Op::Divide) && elements_of(edge) == 1) {
      return concat(operand(edge, 0), op == Op::Multiply ? " * " : " / ", operand(edge, 1));
    }
    if (origins_.is_of_parameters(edge)) return "parameters";
    if (op == Op::Add && elements_of(edge) == 1) {
      const auto part = [&](std::size_t index) {
        return index < operands.size() && operands[index].is_valid() ? write(operands[index])
                                                                     : "constant";
      };
      const std::string first = part(0);
      if (sign_of(edge, 0) < 0) return concat(part(1), " - (", first, ")");
      return sign_of(edge, 1) < 0 ? concat(first, " - ", operand(edge, 1))
                                  : concat(first, " + ", part(1));
    }
    if (op == Op::Loss) return torch_loss(edge);
    if (op == Op::Leaf) return "input";
    std::vector<std::string> parts;
    for (const GraphEdge& each : operands) {
      if (!each.is_valid() || op == Op::Custom || shown_ > kMostNodesShown) continue;
      const bool is_shown = shape_of(each).empty() || op_of(each) == Op::Stack;
      parts.push_back(is_shown ? write(each) : concat(shape_of(each)));
    }
    return concat(name_of(edge), "(", op == Op::Custom ? "..." : join(parts), ")");
  }

 private:
  std::string operand(const GraphEdge& parent, std::size_t index) {
    const auto operands = operands_of(parent);
    if (index < operands.size() && operands[index].is_valid()) {
      const Op op = op_of(before_copies(operands[index]));
      const bool needs_brackets =
          op == Op::Add || (index > 0 && (op == Op::Multiply || op == Op::Divide));
      const std::string text = write(operands[index]);
      return needs_brackets ? concat("(", text, ")") : text;
    }
    if (op_of(parent) == Op::Add) return "constant";
    const at::Tensor constant = constant_of(parent, options_.saved);
    const bool is_plain = constant.unsafeGetTensorImpl()->is_wrapped_number();
    return concat(is_plain ? "" : "tensor(", constant.item<double>(), is_plain ? "" : ")");
  }

  std::string torch_loss(const GraphEdge& edge) const {
    const bool is_mean = reduction_of(edge) == at::Reduction::Mean;
    const double count = is_mean && has_class_targets(edge)
                             ? total_weight_of(edge, options_.saved).item<double>()
                             : static_cast<double>(items_of(edge));
    return concat(name_of(edge), is_mean ? "(mean of " : "(sum of ", count, ")");
  }

  const ReadOptions& options_;
  OriginFinder origins_;
  int shown_ = 0;
};

}  // namespace

std::string expression_of(const at::Tensor& loss, const ReadOptions& options) {
  if (!loss.defined() || !loss.requires_grad()) return "constant";
  try {
    return ExpressionWriter(options).write(torch::autograd::impl::gradient_edge(loss));
  } catch (const HiddenFromReading&) {
    return "hidden";
  }
}

}  // namespace allstep::detail
