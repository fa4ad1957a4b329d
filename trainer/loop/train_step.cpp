#include "trainer/loop/train_step.h"

#include <allstep/optimizers.h>

#include <cmath>

#include "runtime/api/internal.h"
#include "trainer/loop/agreement.h"
#include "trainer/tasks/foreign.h"
#include "trainer/tasks/python_module_proxy.h"
#include "trainer/tasks/weights.h"

namespace allstep::trainer {
namespace {

template <typename Options>
std::unique_ptr<Optimizer> with_groups(const TrainerJob& job, Replica& replica, Options options) {
  options.master_weights = job.context.dtype == at::kBFloat16;
  std::vector<ParameterGroup<Options>> groups(2, {{}, options});
  groups[1].options.weight_decay = 0;
  for (const at::Tensor& parameter : distinct_parameters(*job.model)) {
    const bool decays = parameter.dim() >= 2 || job.config.optimizer.decay_norms_and_biases;
    if (parameter.requires_grad()) groups[decays ? 0 : 1].parameters.push_back(parameter);
  }
  std::erase_if(groups, [](const auto& group) { return group.parameters.empty(); });
  const std::optional<bool> shard = job.config.distributed.shard;
  if (shard == true && job.group.state().is_elastic()) {
    throw SharedError(concat(job.config.document.origin("distributed.shard"),
                             ": with --min-ranks the optimizer's state must outlive any rank, so "
                             "distributed.shard cannot be true"));
  }
  return std::make_unique<BasicOptimizer<Options>>(replica, groups,
                                                   !shard   ? Sharding::Auto
                                                   : *shard ? Sharding::On
                                                            : Sharding::Off);
}

std::unique_ptr<Optimizer> make_optimizer(const TrainerJob& job, Replica& replica) {
  const OptimizerConfig& config = job.config.optimizer;
  const double decay = *config.weight_decay;
  if (config.name == "sgd") {
    return with_groups(job, replica,
                       SGDOptions{.lr = config.lr,
                                  .momentum = config.momentum,
                                  .weight_decay = decay,
                                  .nesterov = config.nesterov});
  }
  const std::vector<double>& betas = config.betas;
  return config.name == "adam"
             ? with_groups(job, replica,
                           AdamOptions{config.lr, betas[0], betas[1], config.eps, decay})
             : with_groups(job, replica,
                           AdamWOptions{config.lr, betas[0], betas[1], config.eps, decay});
}

ReplicaOptions replica_options(const Config& config) {
  ReplicaOptions options;
  options.bucket_mb = config.distributed.bucket_mb.value_or(0);
  if (config.distributed.wire == "float32") options.wire = at::kFloat;
  if (config.distributed.wire == "bfloat16") options.wire = at::kBFloat16;
  options.seed = config.train.seed;
  // Also if the job should stop on such a step: TrainStep then stops it with one message.
  options.non_finite = NonFinite::Skip;
  if (config.train.precision == "fp16") options.loss_scaling = LossScaling();
  options.verify_replicas = config.distributed.verify_replicas;
  options.batch_norm = config.train.sync_batch_norm ? BatchNormMode::Sync : BatchNormMode::Local;
  return options;
}

/// If a step fails on one rank, all throw as it closes. So they can agree on a traceback.
void run_sharing_failure(const TrainerJob& job, Replica& replica, detail::Workload work) {
  if (!job.python) return detail::forward_backward(*replica.state(), work, {});
  bool has_failed_here = false;
  work.on_failure = [&] {
    has_failed_here = true;
    job.python->throw_from_backward();
  };
  try {
    detail::forward_backward(*replica.state(), work, {});
  } catch (const PeerError& error) {
    if (error.cause() == PeerError::Cause::Failed) run_on_all(job.group, [] {});
    throw;
  } catch (const std::exception&) {
    if (has_failed_here) run_on_all(job.group, [] { throw; });
    throw;
  }
}

/// The sum of each loss term's weights over the micro-batches, or else of their samples.
std::vector<double> total_weights(const Share& share,
                                  const std::vector<detail::SampleRange>& ranges) {
  std::vector<double> totals;
  for (const detail::SampleRange& samples : ranges) {
    const Batch* batch = share.micro_batch(samples);
    if (batch == nullptr) continue;
    totals.resize(std::max({totals.size(), batch->weights.size(), std::size_t{1}}));
    if (batch->weights.empty()) totals[0] += static_cast<double>(batch->samples);
    for (std::size_t i = 0; i < batch->weights.size(); ++i) totals[i] += batch->weights[i];
  }
  return totals;
}

/// Grows with each change in place of the batch's tensors.
std::int64_t version_of(const Batch& batch) {
  std::int64_t sum = 0;
  detail::change_tensors(batch.data, [&](const at::Tensor& tensor) {
    if (tensor.defined() && !tensor.is_inference()) sum += tensor._version();
    return tensor;
  });
  return sum;
}

/// A graph that backward has not gone through holds on to its activations.
Outcome without_graph(Outcome outcome) {
  for (at::Tensor& loss : outcome.losses) loss = loss.defined() ? loss.detach() : loss;
  for (Metric& metric : outcome.metrics) {
    if (metric.mean.defined()) metric.mean = metric.mean.detach();
  }
  outcome.outputs = outcome.targets = at::Tensor();  // Only evaluation scores them.
  return outcome;
}

detail::MicroBatch losses_of(const Batch& batch, const Outcome& outcome) {
  if (!batch.weights.empty()) {
    std::vector<Term> terms;
    terms.reserve(outcome.losses.size());
    for (const at::Tensor& loss : outcome.losses) {
      terms.push_back({loss, batch.weights[terms.size()]});
    }
    return detail::micro_batch_of(terms);
  }
  NamedTensors named;
  for (const std::string& name : outcome.names)
    named.emplace_back(name, outcome.losses[named.size()]);
  detail::MicroBatch losses =
      named.empty() ? detail::micro_batch_of(sum_of(outcome)) : detail::micro_batch_of(named);
  // A loss that cannot be read, such as a compiled one, is taken for a mean over the samples.
  losses.fallback_weight = static_cast<double>(batch.samples);
  return losses;
}

}  // namespace

TrainStep::TrainStep(const TrainerJob& job)
    : job_(job),
      replica_(job.group, for_replica(*job.model, job.group.device()), replica_options(job.config),
               {}),
      optimizer_(make_optimizer(job, replica_)),
      meter_(job.group) {}

TrainStep::~TrainStep() = default;

void TrainStep::track_in(Checkpoints& checkpoints) {
  checkpoints.track(kModelName, replica_);
  checkpoints.track("optimizer", *optimizer_);
  checkpoints.track("metrics", meter_.state());
  track_other_state(*job_.model, checkpoints);
}

void TrainStep::run(const Share& share, double learning_rate) {
  optimizer_->zero_grad();
  const Outcomes outcomes = forward_backward(share);
  const at::Tensor& loss = replica_.state()->last_step.loss;  // last_step() may wait for a device.
  if (loss.defined() && loss.is_cpu()) note_loss(loss.item<double>());
  if (!known_to_be_skipped()) {
    meter_.count(share);
    for (const auto& [samples, outcome] : outcomes)
      meter_.add(*share.micro_batch(samples), outcome, loss);
    if (const auto& limit = job_.config.train.clip_norm) replica_.clip_grad_norm(*limit);
  }
  optimizer_->set_lr(learning_rate);
  optimizer_->step();
}

TrainStep::Outcomes TrainStep::forward_backward(const Share& share) {
  Outcomes outcomes;
  std::map<detail::SampleRange, std::int64_t> versions;  // From before the task had each batch.
  const auto compute = [&](detail::SampleRange samples, auto /*seed*/) {
    // What an earlier attempt has made of these samples, and of the later ones, does not count.
    outcomes.erase(outcomes.lower_bound({samples.begin, samples.begin}), outcomes.end());
    const Batch* batch = share.micro_batch(samples);
    if (versions.contains(samples) && batch && versions[samples] != version_of(*batch)) {
      batch = share.reload(samples);
    }
    if (batch == nullptr) return detail::MicroBatch();
    versions[samples] = version_of(*batch);
    const Outcome outcome = forward(job_, *batch);
    outcomes.emplace(samples, without_graph(outcome));
    return losses_of(*batch, outcome);
  };
  detail::Workload work{
      .ranges = share.ranges,
      .batcher = share.batcher,
      .accumulates = job_.config.train.accumulate > 1,
      .compute = compute,
      .key = [&](std::int64_t sample) { return share.indices[sample]; },
      .weights = [&](const auto& ranges) { return total_weights(share, ranges); }};
  run_sharing_failure(job_, replica_, std::move(work));
  return outcomes;
}

bool TrainStep::known_to_be_skipped() const {
  if (!job_.group.device().is_cpu()) return false;  // Asking would wait for the device.
  const std::vector<int>& ranks = replica_.last_step().non_finite_ranks;
  if (ranks.empty()) return false;
  if (!skips_non_finite())
    diverged(
        concat("the gradient of ", detail::name_ranks(job_.group.state().global_ranks(ranks))));
  return true;
}

void TrainStep::note_loss(double loss) {
  constexpr std::int64_t kWindow = 20;
  if (!std::isfinite(loss)) return;
  losses_seen_ = std::min(losses_seen_ + 1, kWindow);
  recent_loss_ =
      std::lerp(recent_loss_.value_or(loss), loss, 1 / static_cast<double>(losses_seen_));
}

void TrainStep::check_finite(double loss) {
  skipped_steps_ = replica_.skipped_steps();
  if (skips_non_finite()) return;
  if (skipped_steps_ > 0) diverged("the gradient of " + counted(skipped_steps_, "recent step"));
  if (!std::isfinite(loss)) diverged("the loss");
}

bool TrainStep::skips_non_finite() const {
  return job_.config.train.non_finite == "skip" || job_.config.train.precision == "fp16";
}

void TrainStep::diverged(const std::string& what) const {
  throw SharedError(
      concat("at step ", replica_.steps(), ", ", what, " is not finite.\n",
             R"(Lower optimizer.lr, set train.clip_norm, or set train.non_finite = "skip".)"));
}

}  // namespace allstep::trainer
