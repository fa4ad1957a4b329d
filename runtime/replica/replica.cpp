#include <allstep/replica.h>

#include <allstep/sampler.h>
#include <c10/util/ScopeExit.h>

#include "runtime/comm/answers.h"
#include "runtime/data/partitioner.h"
#include "runtime/replica/forward_backward.h"
#include "runtime/replica/replica_state.h"

namespace allstep {
namespace {

using detail::SampleRange;

detail::MicroBatch as_micro_batch(const Losses& losses) {
  return std::visit([](const auto& given) { return detail::micro_batch_of(given); }, losses);
}

Replica::Indices part_of(const Replica::Indices& share, SampleRange samples) {
  return {share.begin() + samples.begin, share.begin() + samples.end};
}

}  // namespace

Replica::Replica(const Group& group, detail::Model model, const ReplicaOptions& options,
                 const Call& call) {
  const detail::Answers::Caller caller(group.state(), detail::Answers::Caller::Library);
  state_ = std::make_shared<detail::ReplicaState>(group, std::move(model), options, call);
}

Replica::~Replica() = default;

at::Tensor Replica::forward_backward(const std::function<Losses(const Indices&)>& compute_loss,
                                     const Indices& share, const DistributedSampler& sampler,
                                     const Call& call) {
  detail::MicroBatcher& batcher = sampler.partitioner()->micro_batcher();
  const auto compute = [&](SampleRange samples, auto /*seed*/) {
    return as_micro_batch(compute_loss(part_of(share, samples)));
  };
  detail::forward_backward(*state_,
                           {.ranges = batcher.cut({0, std::ssize(share)}),
                            .batcher = &batcher,
                            .compute = compute,
                            .key = [&](std::int64_t sample) { return share[sample]; }},
                           call);
  return detail::global_loss(*state_, call);
}

at::Tensor Replica::forward_backward_whole(const std::function<Losses()>& compute_loss,
                                           bool has_samples, const Call& call) {
  const auto compute = [&](auto /*samples*/, auto /*seed*/) {
    return as_micro_batch(compute_loss());
  };
  detail::forward_backward(
      *state_, {.ranges = std::vector<SampleRange>(has_samples ? 1 : 0), .compute = compute}, call);
  return detail::global_loss(*state_, call);
}

std::map<std::string, double> Replica::evaluate(
    const std::function<Figures(const Indices&)>& measure, const DistributedSampler& sampler,
    const Call& call) {
  const detail::Model& model = state_->model.module();
  const auto restore_modes = c10::make_scope_exit(model.keep_modes());
  model.eval();
  const at::NoGradGuard no_grad;
  detail::MicroBatcher& batcher = sampler.partitioner()->micro_batcher();
  Metrics metrics(group());
  for (const Indices& share : sampler) {
    const auto add = [&](SampleRange samples) {
      detail::add_figures(metrics, measure(part_of(share, samples)), call);
    };
    detail::for_each_micro_batch(group(), batcher.cut({0, std::ssize(share)}), &batcher, add, call);
  }
  std::map<std::string, double> means;
  for (const auto& [name, mean] : metrics.compute(call)) means[name] = mean.value;
  return means;
}

void Replica::begin_step(const std::vector<double>& weights, int micro_batches, const Call& call) {
  state_->begin_step({weights, micro_batches}, call);
}

void Replica::begin_step_without_weights(int micro_batches, const Call& call) {
  state_->begin_step({std::nullopt, micro_batches}, call);
}

void Replica::backward(const at::Tensor& loss, const Call& call) {
  state_->backward(detail::micro_batch_of(loss), call);
}

void Replica::backward(const NamedTensors& losses, const Call& call) {
  state_->backward(detail::micro_batch_of(losses), call);
}

void Replica::backward(const at::Tensor& loss, double weight, const Call& call) {
  state_->backward({.losses = {{loss, weight}}}, call);
}

void Replica::backward(const std::vector<Term>& terms, const Call& call) {
  state_->backward(detail::micro_batch_of(terms), call);
}

void Replica::backward_retaining_graph(const at::Tensor& loss, const Call& call) {
  detail::MicroBatch micro_batch = detail::micro_batch_of(loss);
  micro_batch.retain_graph = true;
  state_->backward(micro_batch, call);
}

void Replica::backward_retaining_graph(const std::vector<Term>& terms, const Call& call) {
  detail::MicroBatch micro_batch = detail::micro_batch_of(terms);
  micro_batch.retain_graph = true;
  state_->backward(micro_batch, call);
}

void Replica::skip(const Call& call) { state_->backward({}, call); }

at::Tensor Replica::clip_grad_norm(double max_norm, const Call& call) {
  return state_->update.clip(max_norm, call);
}

const Group& Replica::group() const { return state_->group; }
std::int64_t Replica::steps() const { return state_->steps; }
const StepResult& Replica::last_step() const {
  detail::LastStep& step = state_->read_last_step();
  step.fetch_weights();
  return step;
}

at::Generator Replica::shared_generator() const { return state_->rng.shared_generator(); }

double Replica::loss_scale() const {
  state_->read_last_step();
  return state_->scaler.loss_scale();
}

std::int64_t Replica::skipped_steps() const {
  state_->read_last_step();
  return state_->scaler.skipped_steps();
}

detail::StateDict Replica::state_dict(detail::Scope scope) { return state_->state_dict(scope); }

void Replica::load_state_dict(const detail::StateSource& source, detail::Scope scope) {
  state_->load_state_dict(source, scope);
}

}  // namespace allstep
