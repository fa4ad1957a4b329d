#include "runtime/replica/verified_step.h"

#include <ATen/ops/empty_strided.h>

#include "runtime/base/tensor_parts.h"
#include "runtime/replica/replica_state.h"
#include "runtime/verify/verifier.h"

namespace allstep::detail {
namespace {

NamedTensors named_parameters_of(const ReplicaState& replica) {
  const Parameters& parameters = replica.model.parameters();
  NamedTensors named;
  for (int index = 0; index < parameters.count(); ++index) {
    if (!parameters.name(index).empty()) {
      named.emplace_back(parameters.name(index), parameters.tensor(index));
    }
  }
  return named;
}

NamedTensors distinct_buffers_of(const Model& model) {
  NamedTensors all = model.buffers();
  for (auto& named : model.compared_buffers()) {
    if (!find_tensor(all, named.first).defined()) all.push_back(std::move(named));
  }
  return all;
}

/// Collective.
at::Tensor whole_gradient(const Group& group, const Exchange& exchange, int index,
                          const Call& call) {
  const Shape& shape = exchange.layout().shape(index);
  const at::Tensor whole =
      at::empty_strided(shape.sizes, shape.strides, at::dtype(shape.type).device(group.device()));
  if (exchange.is_readable()) {
    exchange.read(index, whole);
  } else {
    const at::Tensor flat = whole.as_strided({shape.count}, {1}).zero_();
    const Slice own = exchange.slice(index);
    flat.narrow(0, own.begin, own.count).copy_(exchange.gradient(index));
    group.all_reduce(flat, ReduceOp::Sum, call);
    if (exchange.divisor().defined()) flat.div_(exchange.divisor());
  }
  return whole.cpu().contiguous();
}

void replace_gradient(const Group& group, const Exchange& exchange, int index,
                      const at::Tensor& gradient) {
  const at::Tensor target = exchange.block().new_view(index);
  const bool is_summed_later = exchange.partials().size() > 1;
  is_summed_later&& group.rank() > 0 ? target.zero_() : target.copy_(gradient);
  if (exchange.divisor().defined()) target.mul_(exchange.divisor());
}

/// A sparse `target` keeps its indices.
void replace_standalone(const at::Tensor& target, const at::Tensor& gradient) {
  const at::Tensor source = target.is_sparse() ? gradient.sparse_mask(target.cpu()) : gradient;
  dense_parts(target).back().variable_data().copy_(dense_parts(source).back());
}

}  // namespace

void verify_new_replica(ReplicaState& replica) {
  Verifier* const verifier = Verifier::active();
  if (verifier == nullptr) return;
  verifier->begin_replica(replica.group, replica.number, named_parameters_of(replica));
  if (replica.options.wire) verifier->forward().notice_type(*replica.options.wire);
  // A scale near the limit of float16 could overflow in only one of the runs.
  constexpr double kHighestScale = 256;
  if (replica.scaler.loss_scale() > kHighestScale) {
    replica.scaler.load(Dict{{"scale", kHighestScale}, {"finite_steps", 0}});
  }
}

void verify_micro_batch(const MicroBatch& micro_batch) {
  Verifier* const verifier = Verifier::active();
  if (verifier == nullptr) return;
  for (const LabelledLoss& each : micro_batch.losses) verifier->forward().notice_loss(each.loss);
}

void verify_step(ReplicaState& replica, const std::vector<int>& used, bool applies,
                 const Call& step_call) {
  Verifier* const verifier = Verifier::active();
  if (verifier == nullptr) return;
  const at::NoGradGuard no_grad;
  const Call call = replica.labelled(step_call, "verify");
  const Group& group = replica.group;
  const Parameters& parameters = replica.model.parameters();
  Gradients& gradients = replica.reducer.gradients();
  const Exchange& exchange = gradients.exchange();
  LastStep& result = replica.read_last_step();
  result.fetch_weights();

  EndedStep step{.replica = replica.number,
                 .number = replica.steps,
                 .place = call.place(),
                 .applies = applies && result.non_finite_ranks.empty(),
                 .loss = result.loss,
                 .counts = result.weights,
                 .buffers = distinct_buffers_of(replica.model.module())};
  for (const int index : used) {
    step.gradients.emplace_back(parameters.name(index),
                                gradients.is_standalone(index)
                                    ? parameters.tensor(index).grad().cpu().to_dense().contiguous()
                                    : whole_gradient(group, exchange, index, call));
  }
  verifier->follow_replica(replica.number, named_parameters_of(replica));
  // No rank returns from this before all have read the gradients, which may lie in peers' memory.
  const std::optional<StepRecord> reference = verifier->end_step(group, step, call);
  verifier->stop_if_done(group, call);
  if (!reference) return;

  for (const int index : used) {
    const at::Tensor given = find_tensor(reference->gradients, parameters.name(index));
    if (!given.defined() || given.sizes() != parameters.tensor(index).sizes()) continue;
    gradients.is_standalone(index) ? replace_standalone(parameters.tensor(index).grad(), given)
                                   : replace_gradient(group, exchange, index, given);
  }
  gradients.refresh(used);
  if (result.loss.defined() && reference->loss.defined()) result.loss.copy_(reference->loss);
  group.barrier(call);
}

void verify_refusal(const Error& error) {
  if (Verifier* const verifier = Verifier::active()) {
    verifier->note({Observation::Kind::Refusal, 0, error.what()});
  }
}

}  // namespace allstep::detail
