#include "runtime/context/graph_collectives.h"

#include <ATen/SequenceNumber.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <allstep/gather.h>

#include <algorithm>
#include <numeric>

#include "common/text.h"
#include "runtime/context/autograd.h"
#include "runtime/context/training_context.h"

namespace allstep {
namespace detail {

void note_graph_collective(const Group& group) {
  TrainingContext& context = TrainingContext::of(group.state());
  if (!context.graph_collectives.refusal.empty()) throw Error(context.graph_collectives.refusal);
  ++context.graph_collectives.run;
  if (!at::GradMode::is_enabled()) context.hidden_collectives.add(at::sequence_number::peek());
}

void announce_graph_collective(const Group& group) {
  if (const auto& announce = TrainingContext::of(group.state()).before_graph_collective) announce();
}

bool any_needs_gradient(const std::vector<at::Tensor>& tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
           return tensor.defined() && tensor.requires_grad();
         });
}

}  // namespace detail

GatheredRows gather_with_grad(const Group& group, const at::Tensor& rows, const Call& call) {
  using detail::concat;
  if (!rows.defined() || rows.dim() == 0) {
    throw Error(concat("gather_with_grad() at ", call.place(), " needs a tensor with rows"));
  }
  detail::note_graph_collective(group);
  // The label makes rows of another shape on some rank a mismatch.
  const Call labelled = call.as_part_of_model(
      concat("gather_with_grad of ", rows.scalar_type(), rows.sizes().slice(1)));
  std::vector<std::int64_t> counts(group.size() + 1);
  counts[group.rank()] = rows.size(0);
  counts.back() = detail::any_needs_gradient({rows});
  counts = group.state().reduce(std::move(counts), ReduceOp::Max, labelled);
  const bool differentiable = counts.back() != 0;
  counts.pop_back();

  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape[0] = std::ranges::max(counts);
  const at::Tensor padded = rows.new_zeros(shape);
  padded.narrow(0, 0, rows.size(0)).copy_(rows.detach());
  std::vector<at::Tensor> parts = group.all_gather(padded, labelled).unbind();
  for (int rank = 0; rank < group.size(); ++rank) {
    parts[rank] = parts[rank].narrow(0, 0, counts[rank]);
  }
  GatheredRows result{at::cat(parts),
                      std::reduce(counts.begin(), counts.begin() + group.rank(), std::int64_t{0})};
  if (differentiable) {
    detail::set_collective_backward(
        group, result.rows, {rows}, {},
        [=, offset = result.offset, count = rows.size(0)](const at::Tensor& gradient, const auto&) {
          detail::announce_graph_collective(group);
          const at::Tensor sum = gradient.clone(at::MemoryFormat::Contiguous);
          group.all_reduce(sum, ReduceOp::Sum, labelled);
          return std::vector{sum.narrow(0, offset, count)};
        },
        /*gathers=*/true);
  }
  return result;
}

}  // namespace allstep
