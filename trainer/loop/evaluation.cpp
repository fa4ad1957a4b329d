#include "trainer/loop/evaluation.h"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <allstep/trace.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "trainer/loop/scores.h"
#include "trainer/tasks/module.h"

namespace allstep::trainer {
namespace {

// Names that no metric of a task's has.
const std::string kSamples = "#samples";
const std::string kSkipped = "#skipped";
const std::string kTerm = "#loss ";

/// The other fields of metrics.jsonl.
constexpr std::array<std::string_view, 8> kTaken{"event", "epoch",   "step", "samples",
                                                 "loss",  "skipped", "lr",   "samples_per_second"};

/// The size of micro-batch that has fit into this rank's memory, kept from one evaluation to the
/// next.
struct EvaluationMemory {
  detail::MicroBatcher batcher{kAutoMicroBatchSize};
};

}  // namespace

void MetricMeter::count(const Share& share) {
  metrics_.add(kSamples, 0, static_cast<double>(share.loaded.size()));
  metrics_.add(kSkipped, 0, static_cast<double>(share.skipped.size()));
}

void MetricMeter::add(const Batch& batch, const Outcome& outcome, const at::Tensor& global_loss) {
  if (batch.weights.empty() && batch.samples > 0) {
    metrics_.add(kTerm + "0", global_loss.defined() ? global_loss : sum_of(outcome).detach(),
                 static_cast<double>(batch.samples));
  }
  for (std::size_t i = 0; i < batch.weights.size(); ++i) {
    if (batch.weights[i] > 0)
      metrics_.add(kTerm + std::to_string(i), outcome.losses[i].detach(), batch.weights[i]);
  }
  for (const Metric& metric : outcome.metrics) {
    if (metric.weight > 0) metrics_.add(metric.name, metric.mean.detach(), metric.weight);
  }
}

Record MetricMeter::total() const {
  Record record{.figures = {{"loss", 0}}};
  double skipped = 0;
  for (const auto& [name, mean] : metrics_.compute()) {
    if (name == kSamples) {
      record.samples = std::llround(mean.weight);
    } else if (name == kSkipped) {
      skipped = mean.weight;
    } else if (name.starts_with(kTerm)) {
      record.figures[0].second += mean.value;
    } else {
      record.figures.emplace_back(name, mean.value);
    }
  }
  if (skipped > 0) record.figures.emplace_back("skipped", skipped);
  return record;
}

at::Tensor sum_of(const Outcome& outcome) {
  at::Tensor sum;
  for (const at::Tensor& loss : outcome.losses) {
    if (loss.defined()) sum = sum.defined() ? sum.add(loss) : loss;
  }
  return sum.defined() ? sum : c10::scalar_to_tensor(0.0);
}

Outcome forward(const TrainerJob& job, const Batch& batch) {
  const Span span(job.group, "forward");
  const std::optional<Autocast> autocast = job.autocast();
  Outcome outcome = job.task->compute(batch);
  if (outcome.losses.empty()) refuse("the task's compute() gave no loss");
  if (!outcome.names.empty() && outcome.names.size() != outcome.losses.size()) {
    refuse("the task's compute() gave ", counted(std::ssize(outcome.losses), "loss"), " and ",
           counted(std::ssize(outcome.names), "name"));
  }
  if (!batch.weights.empty() && outcome.losses.size() != batch.weights.size()) {
    refuse("the task's compute() gave ", counted(std::ssize(outcome.losses), "loss"),
           " and its load() ", counted(std::ssize(batch.weights), "weight"),
           "; each loss needs one");
  }
  for (const Metric& metric : outcome.metrics) {
    if (metric.name.starts_with('#') || std::ranges::count(kTaken, metric.name) > 0) {
      refuse("the task's metric ", in_quotes(metric.name),
             " needs another name: the trainer reports that one");
    }
  }
  return outcome;
}

Inference::Inference(const TrainerJob& job) : job_(job) {
  set_training(*job.model, false);
  for (const at::Device device : {at::Device(at::kCPU), job.group.device()}) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    random_states_.emplace_back(generator, generator.get_state());
  }
}

Inference::~Inference() {
  for (auto& [generator, state] : random_states_) generator.set_state(state);
  set_training(*job_.model, true);
}

Record evaluate(const TrainerJob& job, Split split, const std::function<bool()>& enough) {
  const Span span(job.group, "evaluation");
  const Inference inference(job);
  MetricMeter meter(job.group);
  Scores scores(/*needs_auc=*/job.config.eval.metric == "auc");
  detail::MicroBatcher* const batcher =
      job.task->collective() ? nullptr
                             : &job.group.state().attachments.get<EvaluationMemory>().batcher;
  for (BatchLoader loader(job, split); !loader.empty();) {
    const Share share = loader.next();
    meter.count(share);
    const auto measure = [&](detail::SampleRange samples) {
      const Batch* batch = share.micro_batch(samples);
      if (batch == nullptr) return;
      const Outcome outcome = forward(job, *batch);
      scores.add(outcome);
      meter.add(*batch, outcome);
    };
    job.computing(
        [&] { detail::for_each_micro_batch(job.group, share.ranges, batcher, measure, {}); });
    if (enough()) break;
  }
  Record record = meter.total();
  record.event = "eval";
  for (const auto& [name, value] : scores.total(job.group)) record.set(name, value);
  return record;
}

}  // namespace allstep::trainer
