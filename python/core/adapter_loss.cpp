// Backward for the frameworks' adapters: the user's loss, the framework's multiples of it, and its
// value over all ranks. It runs for every micro-batch, where Python would cost a small model 3%.

#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <allstep/replica.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <cmath>

#include "python/core/convert.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

using namespace py::literals;

/// The factors that a framework has put on a loss, for accumulation and for float16.
///
/// In the loss's graph they could be taken for counts, so they are applied to its gradient. If
/// `scaled` turns out to be more than a multiple of `loss`, it is the loss itself.
class LossFactors {
 public:
  LossFactors(const at::Tensor& loss, const at::Tensor& scaled) : loss_(loss) {
    for (Node node = scaled.grad_fn(); node != loss.grad_fn(); node = multiplied_by(node)) {
      if (!multiplied_by(node)) {
        loss_ = scaled;
        nodes_.clear();
        return;
      }
      nodes_.push_back(node);
    }
  }

  const at::Tensor& loss() const { return loss_; }
  bool empty() const { return nodes_.empty(); }

  at::Tensor times(at::Tensor number) const {
    const at::NoGradGuard no_grad;
    for (const Node& node : nodes_) {
      const std::vector<at::Tensor> results = (*node)({number});
      number = results[0].defined() ? results[0] : results.at(1);
    }
    return number;
  }

 private:
  using Node = decltype(torch::autograd::Edge::function);

  /// What `node` multiplies or divides by a constant, or null if it does something else.
  static Node multiplied_by(const Node& node) {
    if (!node) return {};
    const std::string name = node->name();
    const auto& edges = node->next_edges();
    const auto is_valid = &torch::autograd::Edge::is_valid;
    const bool is_factor = name.starts_with("MulBackward") || name.starts_with("DivBackward");
    if (!is_factor || std::ranges::count_if(edges, is_valid) != 1) return {};
    return std::ranges::find_if(edges, is_valid)->function;
  }

  at::Tensor loss_;
  std::vector<Node> nodes_;
};

struct GlobalLoss {
  at::Tensor loss;
  at::Tensor own;  ///< A copy, since put_into() may overwrite the loss.
  at::Tensor value;
  bool has_sum = false;

  at::Tensor like(const at::Tensor& multiple) const {
    const LossFactors factors(loss, multiple);
    const at::Tensor number = factors.loss().is_same(loss) ? factors.times(value) : multiple;
    return number.detach().to(multiple.options()).reshape(multiple.sizes());
  }
  void put_into(const at::Tensor& multiple) const {
    multiple.variable_data().copy_(like(multiple));
  }
};

/// Collective. If a graph has not kept its terms' values, the ranks that `count` do so equally.
at::Tensor add_up_parts(const Group& group, const std::optional<detail::LossSum>& own_part,
                        const GlobalLoss& loss, bool counts, const Call& call) {
  const auto options = at::device(group.device()).dtype(at::kDouble);
  const bool is_known = own_part && own_part->is_known;
  const at::Tensor part = at::full({}, is_known ? own_part->on_host : std::nan(""), options);
  if (is_known && own_part->on_device.defined()) part.add_(own_part->on_device);
  const at::Tensor count = at::full({}, counts ? 1 : 0, options);
  at::Tensor sums = at::stack({part, counts ? loss.own.reshape({}).to(options) : count, count});
  group.all_reduce(sums, ReduceOp::Sum, call.as("the loss of a micro-batch"));
  const std::vector<at::Tensor> sum = sums.unbind();
  return at::where(sum[0].eq(sum[0]), sum[0], loss.has_sum ? sum[1] : sum[1].div(sum[2]));
}

GlobalLoss backward_for_adapter(Replica& replica, const at::Tensor& loss, const at::Tensor& scaled,
                                std::optional<double> weight, bool retain_graph, bool first,
                                bool last) {
  const LossFactors factors(loss, scaled);
  const at::Tensor& undivided = factors.loss();
  std::optional<unsigned> hook;
  if (!factors.empty()) {
    hook = undivided.register_hook(
        [&](const at::Tensor& seed) { return factors.times(seed).to(seed.options()); });
  }
  const auto unhook = c10::make_scope_exit([&] {
    if (hook) undivided.remove_hook(*hook);
  });

  return collective([&](const Call& call) {
    // The step's loss is the micro-batch's only if that is the whole step.
    detail::MicroBatchReport report;
    if (!first || !last) report.own_part.emplace();
    // The weights of two micro-batches need not be in one unit, so only the first is compared.
    replica.state()->backward({.losses = {{undivided, weight}},
                               .retain_graph = retain_graph,
                               .last = last,
                               .report = &report,
                               .checks_weights = first},
                              call);
    GlobalLoss result{undivided, undivided.detach().clone(), replica.state()->last_step.loss,
                      report.has_sum};
    if (report.own_part || !result.value.defined())
      result.value = add_up_parts(replica.group(), report.own_part, result, weight != 0, call);
    return result;
  });
}

}  // namespace

void bind_adapter_loss(py::module_& module) {
  py::class_<GlobalLoss>(module, "GlobalLoss")
      .def_readonly("own", &GlobalLoss::own)
      .def_readonly("value", &GlobalLoss::value)
      .def_readonly("has_sum", &GlobalLoss::has_sum)
      .def("like", &GlobalLoss::like, "multiple"_a)
      .def("put_into", &GlobalLoss::put_into, "multiple"_a);
  module.def(
      "undivided_loss",
      [](const at::Tensor& loss, const at::Tensor& scaled) {
        return LossFactors(loss, scaled).loss();
      },
      "loss"_a, "scaled"_a);
  module.def("backward_for_adapter", &backward_for_adapter, "replica"_a, "loss"_a, "scaled"_a,
             "weight"_a, "retain_graph"_a, "first"_a, "last"_a);
}

}  // namespace allstep::python
