#include "runtime/context/autograd.h"

#include <ATen/ops/full.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <unordered_set>

#include "runtime/comm/comm.h"
#include "runtime/context/training_context.h"

namespace allstep::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// A shared_ptr in older versions of LibTorch, an intrusive_ptr in newer ones.
using NodePointer = decltype(autograd::Edge::function);

template <typename Kind, typename Pointer = NodePointer, typename... Arguments>
Pointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<Kind>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...);
  }
}

class TakingHook : public autograd::FunctionPreHook {
 public:
  explicit TakingHook(std::function<bool(const at::Tensor&)> take) : take_(std::move(take)) {}

  variable_list operator()(const variable_list& gradients) override {
    return take_(gradients.at(0)) ? variable_list(1) : gradients;
  }

 private:
  std::function<bool(const at::Tensor&)> take_;
};

class CollectiveNode : public autograd::Node {
 public:
  CollectiveNode(const Group& group, const variable_list& saved, CollectiveBackward backward)
      : group_(group), backward_(std::move(backward)) {
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
    ++context().graph_collectives.alive;
  }
  CollectiveNode(const CollectiveNode&) = delete;
  CollectiveNode& operator=(const CollectiveNode&) = delete;
  ~CollectiveNode() override { --context().graph_collectives.alive; }

  std::string name() const override { return "allstep::CollectiveBackward"; }

  void release_variables() override {
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  TrainingContext& context() const { return TrainingContext::of(group_.state()); }

  variable_list apply(variable_list&& gradients) override {
    if (at::GradMode::is_enabled()) {
      throw Error(
          "BatchNorm over the global batch and gather_with_grad() cannot be differentiated twice. "
          "For stock BatchNorm layers, make the Replica with batch_norm=\"local\"");
    }
    variable_list saved;
    for (const auto& variable : saved_) saved.push_back(variable.unpack());
    return backward_(gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like(), saved);
  }

  Group group_;
  std::vector<autograd::SavedVariable> saved_;
  CollectiveBackward backward_;
};

/// Reading a loss tells by this node's name that what lies above it is the same on all ranks.
class GatherNode : public CollectiveNode {
 public:
  using CollectiveNode::CollectiveNode;

  std::string name() const override { return "allstep::GatherBackward"; }
};

std::vector<NodePointer> roots_of(const std::vector<SeededLoss>& losses) {
  std::vector<NodePointer> roots;
  for (const SeededLoss& each : losses) {
    if (each.loss.defined()) roots.push_back(each.loss.grad_fn());
  }
  return roots;
}

std::vector<NodePointer> nodes_under(std::vector<NodePointer> pending) {
  std::vector<NodePointer> nodes;
  std::unordered_set<const autograd::Node*> seen;
  while (!pending.empty()) {
    const NodePointer node = std::move(pending.back());
    pending.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    nodes.push_back(node);
    for (const autograd::Edge& edge : node->next_edges()) pending.push_back(edge.function);
  }
  return nodes;
}

/// The nodes whose backward runs collectives: allstep's own, and those of custom functions in whose
/// forward one ran, as in re-entrant checkpointing.
std::vector<NodePointer> collectives_under(std::vector<NodePointer> roots,
                                           const HiddenCollectives& hidden) {
  std::vector<NodePointer> nodes = nodes_under(std::move(roots));
  std::ranges::sort(nodes, std::greater(), [](const auto& node) { return node->sequence_nr(); });
  std::vector<NodePointer> found;
  std::uint64_t later = UINT64_MAX;
  for (const NodePointer& node : nodes) {
    if (dynamic_cast<const CollectiveNode*>(node.get()) != nullptr ||
        (dynamic_cast<const autograd::TraceableFunction*>(node.get()) == nullptr &&
         hidden.between(node->sequence_nr(), later))) {
      found.push_back(node);
    }
    later = node->sequence_nr();
  }
  return found;
}

/// A seed that is too large for a half type becomes infinity, where at::full() would throw.
at::Tensor seed_for(const at::Tensor& loss, double seed, const at::Tensor& scale) {
  const at::ScalarType wide = c10::promoteTypes(loss.scalar_type(), at::kFloat);
  at::Tensor tensor = at::full(loss.sizes(), seed, loss.options().dtype(wide));
  if (scale.defined()) tensor.mul_(scale.to(loss.device()));
  return tensor.to(loss.scalar_type());
}

}  // namespace

GradientHook::GradientHook(const at::Tensor& parameter,
                           std::function<bool(const at::Tensor&)> take) {
  // The parameter only has a weak reference to this node, so it is kept here.
  const NodePointer accumulator = autograd::impl::grad_accumulator(parameter);
  accumulator_ = accumulator.get();
  accumulator->add_pre_hook(std::make_unique<TakingHook>(std::move(take)));
  remove_ = [accumulator, mine = accumulator->pre_hooks().back().get()] {
    std::erase_if(accumulator->pre_hooks(), [&](const auto& hook) { return hook.get() == mine; });
  };
}

GradientHook::~GradientHook() { remove_(); }

bool GradientHook::follow(const at::Tensor& parameter) const {
  const NodePointer accumulator = autograd::impl::try_get_grad_accumulator(parameter);
  if (accumulator.get() != accumulator_) return false;
  if (accumulator->input_metadata(0).shape_as_dim_vector() != parameter.sym_sizes()) {
    accumulator->clear_input_metadata();
    accumulator->add_input_metadata(parameter);
  }
  return true;
}

std::function<void()> suspend_post_accumulate_hooks(const std::vector<at::Tensor>& parameters) {
  using Hooks = std::unique_ptr<autograd::PostAccumulateGradHook>;
  const auto taken = std::make_shared<std::vector<std::pair<at::Tensor, Hooks>>>();
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.requires_grad()) continue;
    Hooks& hooks = autograd::impl::post_acc_grad_hooks(parameter);
    if (hooks) taken->emplace_back(parameter, std::move(hooks));
  }
  return [taken] {
    for (auto& [parameter, hooks] : *taken) {
      autograd::impl::post_acc_grad_hooks(parameter) = std::move(hooks);
    }
  };
}

void run_post_accumulate_hooks(const at::Tensor& parameter) {
  if (!parameter.requires_grad()) return;
  if (const auto& hooks = autograd::impl::post_acc_grad_hooks(parameter)) {
    const at::NoGradGuard no_grad;
    (*hooks)(parameter);
  }
}

std::vector<at::Tensor> leaves_under(const std::vector<SeededLoss>& losses) {
  std::vector<at::Tensor> leaves;
  for (const NodePointer& node : nodes_under(roots_of(losses))) {
    if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node.get())) {
      leaves.push_back(leaf->variable);
    }
  }
  return leaves;
}

void run_backward(const TrainingContext& context, const std::vector<SeededLoss>& losses,
                  bool retain_graph) {
  autograd::edge_list roots;
  variable_list seeds;
  std::vector<NodePointer> unseeded;
  for (const auto& [loss, seed, scale] : losses) {
    if (!loss.defined() || !loss.requires_grad()) continue;
    if (seed != 0) {
      roots.push_back(autograd::impl::gradient_edge(loss));
      seeds.push_back(seed_for(loss, seed, scale));
    } else if (context.graph_collectives.alive > 0 || !context.hidden_collectives.empty()) {
      unseeded.push_back(loss.grad_fn());
    }
  }
  for (const NodePointer& node :
       collectives_under(std::move(unseeded), context.hidden_collectives)) {
    for (std::uint32_t input = 0; input < node->num_inputs(); ++input) {
      const auto& metadata = node->input_metadata(input);
      if (metadata.was_default_constructed()) continue;  // An output without a gradient.
      roots.emplace_back(node, input);
      seeds.push_back(metadata.zeros_like());
    }
  }
  if (roots.empty()) return;
  autograd::Engine::get_default_engine().execute(roots, seeds, retain_graph,
                                                 /*create_graph=*/false, /*accumulate_grad=*/true);
}

void set_collective_backward(const Group& group, const at::Tensor& output,
                             const std::vector<at::Tensor>& inputs,
                             const std::vector<at::Tensor>& saved, CollectiveBackward backward,
                             bool gathers) {
  NodePointer node = gathers ? make_node<GatherNode>(group, saved, std::move(backward))
                             : make_node<CollectiveNode>(group, saved, std::move(backward));
  node->set_next_edges(autograd::collect_next_edges(inputs));
  const std::uint32_t input = node->add_input_metadata(output);
  autograd::impl::set_gradient_edge(output, {std::move(node), input});
}

}  // namespace allstep::detail
