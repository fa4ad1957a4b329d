#include "runtime/replica/forward_backward.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/nn/batch_norm.h"
#include "runtime/objects/shared_settings.h"
#include "runtime/replica/out_of_memory.h"
#include "runtime/replica/replica_state.h"
#include "runtime/replica/step.h"
#include "runtime/replica/step_buffers.h"

namespace allstep::detail {
namespace {

constexpr const char* kSeedTopic = "the micro-batches";

/// Cuts the micro-batches from number `first` on anew, at the batcher's present size.
void cut_again(std::vector<SampleRange>& ranges, std::size_t first, const MicroBatcher& batcher) {
  if (first >= ranges.size() || ranges.back().end == ranges[first].begin) return;
  const std::vector<SampleRange> rest = batcher.cut({ranges[first].begin, ranges.back().end});
  ranges.resize(first);
  ranges.insert(ranges.end(), rest.begin(), rest.end());
}

/// One call of forward_backward().
class ForwardBackward final : public StepDriver {
 public:
  ForwardBackward(ReplicaState& replica, const Workload& work, const Call& call);
  ForwardBackward(const ForwardBackward&) = delete;
  ForwardBackward& operator=(const ForwardBackward&) = delete;
  ~ForwardBackward() override;

  void run();

 private:
  bool can_count_ahead() const override { return may_be_cut_ && !counts_ahead(); }
  std::exception_ptr review_failure() override;
  void before_close() override;

  bool counts_ahead() const;
  void note_gradients();
  void attempt();
  void undo_attempt();
  void count_ahead();
  /// Forward for the current micro-batch. A failure is in the result, unless this rank can mend it.
  MicroBatch forward(bool is_open);
  MicroBatch compute();
  MicroBatch compute_fixed();
  MicroBatch compute_finer();
  /// Whether the micro-batches are now smaller, so that the `failure` may not come again.
  bool answers_with_finer_cut(const std::exception_ptr& failure, bool can_retry);
  std::string changes_result(const std::string& reason) const;

  ReplicaState& replica_;
  const Workload& work_;
  const Call& call_;
  GraphCollectives& in_graph_ = replica_.context.graph_collectives;
  const bool is_fixed_ = work_.batcher != nullptr && work_.batcher->is_fixed();
  const bool is_automatic_ = work_.batcher != nullptr && work_.batcher->is_automatic();
  const bool may_be_cut_ = is_fixed_ || is_automatic_ || work_.accumulates;
  const std::int64_t steps_before_ = replica_.steps;

  std::vector<SampleRange> ranges_ = work_.ranges;
  std::size_t current_ = 0;
  bool is_repeated_ = false;
  std::exception_ptr forward_failure_;
  bool is_out_of_memory_ = false;  ///< In forward, too late to go on without the other ranks.
  std::optional<MemoryRetries> retries_;

  std::optional<StepBuffers> buffers_;
  std::optional<BufferFingerprints> after_first_;  ///< As the first fixed micro-batch left them.
  /// The parameters whose `.grad` was defined, each with the layout of that.
  std::vector<std::pair<at::Tensor, at::Layout>> with_gradient_;
  bool adds_to_gradients_ = false;  ///< On some rank one of those was not zero.
};

ForwardBackward::ForwardBackward(ReplicaState& replica, const Workload& work, const Call& call)
    : replica_(replica), work_(work), call_(call) {
  if (may_be_cut_) note_gradients();
  if (is_automatic_) retries_.emplace(replica_.group, *work_.batcher, call_);
  if (is_fixed_ || work_.accumulates) buffers_.emplace(replica_.model.module());
  if (!is_fixed_) return;
  const std::optional<std::uint64_t> seed = replica_.rng.later_seed();
  SharedSettings::of(replica_.group.state())
      .declare(kSeedTopic, {{"the seed", seed ? Value(*seed) : Value("the Replica's")}},
               "A micro-batch of a fixed size must draw the same numbers on any rank. Give "
               "manual_seed() the same number on all ranks, or call it before making the Replica.");
  in_graph_.norms_are_local = true;
  in_graph_.refusal =
      concat("in the step at ", call_.place(),
             ", gather_with_grad() would join whichever micro-batches the ranks happen to run "
             "together: leave out micro_batch_size, or compare samples within a micro-batch");
}

ForwardBackward::~ForwardBackward() {
  in_graph_.norms_are_local = false;
  in_graph_.refusal.clear();
  if (is_fixed_) SharedSettings::of(replica_.group.state()).forget(kSeedTopic);
}

// ---- Attempts

// A step that has opened takes over what `.grad` held, and cannot give it back.
void ForwardBackward::note_gradients() {
  for (const at::Tensor& parameter : replica_.model.parameters().tensors()) {
    if (parameter.grad().defined())
      with_gradient_.emplace_back(parameter, parameter.grad().layout());
  }
  if (with_gradient_.empty()) return;
  Gradients& gradients = replica_.reducer.gradients();
  adds_to_gradients_ = replica_.group.any(gradients.hold_values(gradients.inspect()),
                                          replica_.labelled(call_, "gradients of earlier steps"));
}

bool ForwardBackward::counts_ahead() const {
  return adds_to_gradients_ || (may_be_cut_ && replica_.losses.needs_totals(
                                                   replica_.group.state().connection.generation));
}

void ForwardBackward::run() {
  while (true) {
    try {
      attempt();
      if (retries_) retries_->succeed();
      return;
    } catch (const RepeatStep&) {
      undo_attempt();
    } catch (const LossRefused&) {
      undo_attempt();
      if (!can_count_ahead()) throw;
      replica_.losses.notice_need_for_totals();
    } catch (...) {
      undo_attempt();
      // The ranks may have missed each other as a result, but the first error is the cause.
      if (forward_failure_) std::rethrow_exception(forward_failure_);
      throw;
    }
    is_repeated_ = true;
    forward_failure_ = nullptr;
    is_out_of_memory_ = false;
    for (const auto& [parameter, layout] : with_gradient_) {
      if (parameter.grad().defined()) continue;
      parameter.mutable_grad() =
          layout == at::kStrided ? at::zeros_like(parameter)
                                 : at::zeros(parameter.sizes(), parameter.options().layout(layout));
    }
  }
}

void ForwardBackward::attempt() {
  current_ = 0;
  if (is_automatic_) cut_again(ranges_, 0, *work_.batcher);
  Declaration declaration{.micro_batches = std::max(static_cast<int>(ranges_.size()), 1),
                          .driver = this};
  if (work_.weights) declaration.weights = work_.weights(ranges_);
  replica_.begin_step(std::move(declaration), call_);
  if (counts_ahead()) count_ahead();
  for (current_ = 0; replica_.step; ++current_) {
    replica_.backward(forward(/*is_open=*/current_ > 0), call_);
  }
}

void ForwardBackward::undo_attempt() {
  replica_.drop_step();
  if (buffers_ && replica_.steps == steps_before_) buffers_->start_over();
}

// A single micro-batch is counted when the step opens, so it needs no forward pass for that.
void ForwardBackward::count_ahead() {
  for (current_ = 0; ranges_.size() > 1 && current_ < ranges_.size(); ++current_) {
    replica_.step->count_ahead(forward(/*is_open=*/false), call_);
  }
  // The BatchNorm of ranks with more micro-batches must not meet this rank's next forward.
  if (work_.accumulates) replica_.norms.serve_until_idle(call_);
  if (buffers_) buffers_->start_over();
}

void ForwardBackward::before_close() {
  if (!is_fixed_ || !replica_.options.sync_buffers) return;
  buffers_->merge_statistics(replica_.group, replica_.labelled(call_, "running statistics"));
}

// ---- Forward

MicroBatch ForwardBackward::forward(bool is_open) {
  while (!ranges_.empty() && !forward_failure_) {
    try {
      try {
        return compute();
      } catch (...) {
        const bool can_retry = !is_open || !adds_to_gradients_;
        if (!answers_with_finer_cut(std::current_exception(), can_retry)) throw;
      }
    } catch (...) {
      forward_failure_ = std::current_exception();
      break;
    }
    // Until the step is open no other rank has heard of it, so this one starts over alone.
    if (!is_open) throw RepeatStep();
    is_out_of_memory_ = counts_ahead();
    if (is_out_of_memory_) return {.failure = std::make_exception_ptr(RepeatStep())};
    cut_again(ranges_, current_, *work_.batcher);
    replica_.step->redeclare(static_cast<int>(ranges_.size() - current_));
  }
  return {.failure = forward_failure_};
}

MicroBatch ForwardBackward::compute() {
  if (is_fixed_) return compute_fixed();
  // A share that is whole goes on with the stream that the loop has been drawing from.
  if (ranges_.size() > 1 || is_repeated_) {
    replica_.rng.begin_micro_batch(1 + static_cast<int>(current_));
  }
  const bool is_finer = is_automatic_ && (ranges_.size() > 1 || retries_->has_run_out());
  return is_finer ? compute_finer() : work_.compute(ranges_[current_], std::nullopt);
}

MicroBatch ForwardBackward::compute_fixed() {
  const SampleRange samples = ranges_[current_];
  const ReplicaOptions& options = replica_.options;
  if (current_ > 0 && options.sync_buffers) buffers_->restore();
  MicroBatch losses =
      work_.compute(samples, replica_.rng.begin_fixed_micro_batch(work_.key(samples.begin)));
  if (!options.sync_buffers) return losses;
  buffers_->add_statistics(samples.size());

  // The step compares the ranks' buffers, and this each rank's micro-batches.
  const bool is_thorough = replica_.losses.is_early() || replica_.check.is_thorough();
  if (!options.verify_replicas || !is_thorough || ranges_.size() == 1) return losses;
  NamedTensors buffers = replica_.model.module().buffers();
  std::erase_if(buffers, [](const auto& named) { return is_running_statistic(named.first); });
  const BufferFingerprints now = fingerprints_of(buffers);
  if (current_ == 0) after_first_ = now;
  if (const auto name = changed_buffer(*after_first_, now)) {
    throw Error(concat("in the step at ", call_.place(), ", buffer ", *name,
                       " follows the samples of each micro-batch, so no value of it is that of "
                       "the batch. Update it outside forward, or leave out micro_batch_size. If "
                       "each rank is to keep its own, list it in the module's "
                       "_ddp_params_and_buffers_to_ignore, or turn sync_buffers off"));
  }
  return losses;
}

// ---- Running out of memory

MicroBatch ForwardBackward::compute_finer() {
  constexpr const char* kMixesSamples =
      "BatchNorm in training mode, or gather_with_grad(), would see a part of the batch";
  in_graph_.refusal = changes_result(kMixesSamples);
  if (current_ > 0) return work_.compute(ranges_[current_], std::nullopt);

  const auto buffers = [&] {
    return retries_->has_run_out() ? fingerprints_of(replica_.model.module().buffers())
                                   : BufferFingerprints();
  };
  const BufferFingerprints before = buffers();
  const BatchNormWatch watch;
  MicroBatch losses = work_.compute(ranges_[current_], std::nullopt);
  if (watch.has_seen_any()) throw TooLargeForMemory(changes_result(kMixesSamples));
  if (const auto name = changed_buffer(before, buffers())) {
    throw TooLargeForMemory(changes_result(concat("each forward pass changes buffer ", *name)));
  }
  return losses;
}

std::string ForwardBackward::changes_result(const std::string& reason) const {
  return concat(retries_->heading(),
                " for its share, and a finer cut would change the result: ", reason,
                ". Lower the batch size, add ranks, or give micro_batch_size a number");
}

bool ForwardBackward::answers_with_finer_cut(const std::exception_ptr& failure, bool can_retry) {
  const std::optional<std::string> message =
      is_automatic_ && !ranges_.empty() ? failed_allocation(failure) : std::nullopt;
  if (!message) return false;
  if (!can_retry) {
    throw TooLargeForMemory(concat(
        retries_->heading(), ", and cannot repeat the step, since that was adding to an earlier ",
        "gradient. Call zero_grad() before each step, and raise the batch size in place of taking "
        "several steps for one update: ",
        *message));
  }
  retries_->shrink(ranges_[current_], *message);
  // A single rank has not had to check its weights so far, since it had the whole batch.
  if (replica_.group.size() == 1) replica_.losses.notice_new_terms();
  return true;
}

std::exception_ptr ForwardBackward::review_failure() {
  if (is_out_of_memory_) return nullptr;
  try {
    try {
      work_.on_failure();
      throw;
    } catch (...) {
      if (forward_failure_ ||
          !answers_with_finer_cut(std::current_exception(), !adds_to_gradients_))
        throw;
    }
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

void forward_backward(ReplicaState& replica, const Workload& work, const Call& call) {
  replica.require_between_steps("forward_backward()", call);
  ForwardBackward(replica, work, call).run();
}

at::Tensor global_loss(ReplicaState& replica, const Call& call) {
  if (replica.last_step.loss.defined()) return replica.last_step.loss;
  replica.warn_once("unknown loss", [&] {
    return concat("forward_backward() at ", call.place(),
                  " returns NaN, since its loss adds up terms with different counts whose values "
                  "the graph has not kept. The gradients are right. To get the loss too, return "
                  "those terms by name");
  });
  return at::full({}, NAN, at::device(replica.group.device()).dtype(at::kDouble));
}

void for_each_micro_batch(const Group& group, std::vector<SampleRange> ranges,
                          MicroBatcher* batcher, const std::function<void(SampleRange)>& measure,
                          const Call& call) {
  if (batcher == nullptr || !batcher->is_automatic()) {
    std::ranges::for_each(ranges, measure);
    return;
  }
  MemoryRetries retries(group, *batcher, call);
  cut_again(ranges, 0, *batcher);
  for (std::size_t index = 0; index < ranges.size();) {
    try {
      measure(ranges[index]);
      ++index;
    } catch (const std::exception&) {
      const std::optional<std::string> message = failed_allocation(std::current_exception());
      if (!message) throw;
      retries.shrink(ranges[index], *message);
      cut_again(ranges, index, *batcher);
    }
  }
  retries.succeed();
}

void add_figures(Metrics& metrics, const Figures& figures, const Call& call) {
  std::vector<at::Tensor> means;
  for (const auto& [name, figure] : figures) {
    const at::Tensor& values = figure.values;
    if (!values.defined() || (figure.weight ? values.numel() != 1 : values.dim() == 0)) {
      throw Error(concat("evaluate() at ", call.place(), " cannot tell what \"", name,
                         "\" is the mean over. Return a value for each sample, as "
                         "reduction=\"none\" and `predicted == labels` give, or a pair of one mean "
                         "and its count"));
    }
    means.push_back(values.detach().to(at::kDouble).mean());
  }
  for (auto mean = means.begin(); const auto& [name, figure] : figures) {
    metrics.add(name, *mean++, figure.weight.value_or(static_cast<double>(figure.values.numel())));
  }
}

}  // namespace allstep::detail
