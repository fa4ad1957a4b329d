#include "runtime/reducer/reducer.h"
#include "runtime/reducer/hook_check.h"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

namespace allstep::detail {

namespace {

std::size_t bucket_bytes_of(const ReplicaOptions& options) {
  if (!(options.bucket_mb >= 0)) throw Error("bucket_mb must be a positive number");
  return static_cast<std::size_t>(std::ceil(std::min(options.bucket_mb, 1e9) * (1 << 20)));
}

}  // namespace

Reducer::Reducer(Comm& group, const Parameters& parameters, const std::vector<int>& sparse,
                 const ReplicaOptions& options, LazyGradient::Raise raise,
                 std::function<void()> on_plain_gradient, const Call& call)
    : group_(group),
      parameters_(parameters),
      context_(TrainingContext::of(group)),
      wire_(options.wire),
      order_(group, parameters, bucket_bytes_of(options)),
      gradients_(context_, parameters, raise),
      on_plain_gradient_(std::move(on_plain_gradient)) {
  order_.expect_sparse(sparse, call);
  order_.follow_parameters(call);
  // A device's allocator has its memory at hand, and the buckets must be there before activations
  // fill it. An accumulator keeps the stream on which it was made, so a device's is left to
  // forward.
  if (!group.connection.device.is_cpu()) {
    rebuild(/*sharded=*/false, call);
    return;
  }
  // Fresh pages are slow to get, and a sharded optimizer would replace these buckets unused.
  gradients_.set_exchange(
      Exchange::make(group_, order_.without_buckets(), /*sharded=*/false, wire_, call));
  watch_parameters();
}

void Reducer::rebuild(bool sharded, const Call& call, bool place_weights) {
  const std::shared_ptr<Exchange>& now = gradients_.shared_exchange();
  if (now && now->block().shared_layout() == order_.layout() && now->sharded() == sharded) {
    if (place_weights) now->place_weights(parameters_, call);
    return;
  }
  gradients_.set_exchange(nullptr);  // Frees the old buckets before there are new ones.
  gradients_.set_exchange(Exchange::make(group_, order_.layout(), sharded, wire_, call,
                                         place_weights ? &parameters_ : nullptr));
}

void Reducer::make_dense(int index, bool dense) {
  if (index >= std::ssize(made_dense_)) made_dense_.resize(parameters_.count());
  made_dense_[index] = dense;
}

bool Reducer::is_made_dense(int index) const {
  return index < std::ssize(made_dense_) && made_dense_[index] != 0;
}

// A step without backward carries all gradients over to the new buckets.
void Reducer::move_into_buckets(const Group& group, const Call& call) {
  std::vector<int> moving;
  for (int index = 0; index < parameters_.count(); ++index) {
    if (gradients_.is_standalone(index) && is_made_dense(index)) moving.push_back(index);
  }
  if (moving.empty()) return;
  order_.include(moving);
  const std::vector<GradState> grads = gradients_.inspect();
  group.barrier(call);  // No peer reads this rank's buckets any more.
  gradients_.withdraw();
  open({.sharded = exchange().sharded(), .call = call}, grads, call);
  Outcome outcome = finish();
  publish(group, outcome, group_.reduce(outcome.buckets.uses(), ReduceOp::Max, call));
}

void Reducer::abandon() {
  const std::lock_guard lock(mutex_);
  step_.reset();
  due_after_.clear();
}

void Reducer::watch_parameters() {
  hooks_.resize(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    const at::Tensor& parameter = parameters_.tensor(index);
    if (hooks_[index] && hooks_[index]->follow(parameter)) continue;
    hooks_[index].reset();
    if (!parameter.requires_grad()) continue;
    hooks_[index] = std::make_unique<GradientHook>(
        parameter, [this, index](const at::Tensor& gradient) { return offer(index, gradient); });
  }
}

void Reducer::open(Settings settings, const std::vector<GradState>& grads, const Call& call) {
  const at::NoGradGuard no_grad;
  // Old buckets stay beside new ones only if they have gradients to pass on.
  const std::shared_ptr<Exchange> previous =
      std::ranges::any_of(grads, &GradState::in_bucket) ? gradients_.shared_exchange() : nullptr;
  rebuild(settings.sharded, call);
  Exchange& exchange = gradients_.exchange();
  if (planned_for_ != exchange.block().shared_layout() || !exchange.overlaps()) due_after_.clear();
  source_rank_ = settings.source_rank;
  outside_scale_ = {1, settings.loss_scale};
  const Buckets::Check check = !settings.check_finite          ? Buckets::Check::None
                               : settings.loss_scale.defined() ? Buckets::Check::FiniteSum
                                                               : Buckets::Check::Finite;
  check_hooks_ = settings.check_hooks;
  arrived_ = 0;
  collectives_ = 0;
  step_.emplace(Outcome{{group_, exchange, parameters_, check, std::move(settings.call)},
                        std::vector<int>(parameters_.count()),
                        {},
                        std::vector<std::int64_t>(exchange.layout().buckets().size())});
  carry_over(grads, previous ? *previous : exchange);
}

void Reducer::carry_over(const std::vector<GradState>& grads, Exchange& previous) {
  const Exchange& exchange = gradients_.exchange();
  Buckets& buckets = step_->buckets;

  std::vector<int> carried;
  for (int index = 0; index < std::ssize(grads); ++index) {
    if (grads[index].in_bucket) carried.push_back(previous.layout().bucket_of(index));
  }
  std::ranges::sort(carried);
  carried.erase(std::ranges::unique(carried).begin(), carried.end());
  const bool has_partials = previous.restart(carried, source_rank_);
  if (has_partials && &previous == &exchange && outside_scale_.on_device.defined()) {
    for (const int index : carried) {
      const at::Tensor& bucket = exchange.block().bucket(index);
      bucket.mul_(unrounded(outside_scale_.on_device, bucket));
    }
  }

  for (int index = 0; index < std::ssize(grads); ++index) {
    const GradState& own = grads[index];
    if (!own.defined || !exchange.layout().covers(index)) continue;
    const bool carries = own.in_bucket && has_partials;
    if (own.in_bucket || !own.extra.defined())
      buckets.keep(index, carries && &previous == &exchange);
    if (carries && &previous != &exchange)
      buckets.add(index, previous.block().view(index), outside_scale_);
    if (!own.extra.defined()) continue;
    own.is_partial ? add(index, own.extra, outside_scale_) : add_global(index, own.extra);
  }
  buckets.write_all();
}

bool Reducer::stays_sparse(int index, const at::Tensor& gradient) const {
  return gradient.is_sparse() && !(is_made_dense(index) && exchange().layout().has(index));
}

void Reducer::add(int index, const at::Tensor& gradient, const Factor& scale) {
  stays_sparse(index, gradient) ? step_->buckets.add_sparse(index, gradient, scale)
                                : step_->buckets.add(index, gradient, scale);
}

void Reducer::add_global(int index, const at::Tensor& gradient) {
  if (group_.host().rank() == source_rank_) return add(index, gradient, outside_scale_);
  if (!stays_sparse(index, gradient)) step_->buckets.keep(index, /*in_place=*/false);
}

void Reducer::collect(const std::function<void()>& backward, const Factor& scale, bool may_send) {
  watch_parameters();
  take_stray_gradients(/*from_backward=*/false);
  const Layout& layout = gradients_.exchange().layout();
  awaited_.assign(parameters_.count(), 0);
  missing_.assign(layout.buckets().size(), 0);
  for (int index = 0; index < parameters_.count(); ++index) {
    if (!parameters_.tensor(index).requires_grad() || !layout.has(index)) continue;
    awaited_[index] = 1;
    ++missing_[layout.bucket_of(index)];
  }
  scale_ = scale;
  sending_ = may_send && gradients_.exchange().overlaps();

  auto outer = std::exchange(context_.before_graph_collective, [this] { send_what_is_due(); });
  const auto set_collecting = [&](bool collecting) {
    const std::lock_guard lock(mutex_);
    collecting_ = collecting;
    context_.backwards_running += collecting ? 1 : -1;
  };
  set_collecting(true);
  const auto stop = c10::make_scope_exit([&] {
    set_collecting(false);
    context_.before_graph_collective = std::move(outer);
  });
  const auto resume = c10::make_scope_exit(suspend_post_accumulate_hooks(parameters_.tensors()));
  std::optional<HookCheck> hooks;
  if (check_hooks_) hooks.emplace(parameters_);
  backward();
  if (hooks) hooks->verify(step_->buckets.call());
  take_stray_gradients(/*from_backward=*/true);
}

bool Reducer::offer(int index, const at::Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  if (collecting_) {
    receive(index, gradient);
    return true;
  }
  if (!gradient.defined()) return false;
  if (context_.backwards_running == 0) on_plain_gradient_();
  return gradients_.intercept(index, gradient);
}

void Reducer::receive(int index, const at::Tensor& gradient) {
  const at::NoGradGuard no_grad;
  Buckets& buckets = step_->buckets;
  const int bucket = gradients_.exchange().layout().bucket_of(index);
  step_->arrivals[index] = ++arrived_;
  if (gradient.defined()) add(index, gradient, scale_);
  if (!exchange().layout().has(index)) return;
  step_->full_after[bucket] = collectives_;
  if (std::exchange(awaited_[index], 0) != 0 && --missing_[bucket] == 0) buckets.write(bucket);
  while (sending_ && buckets.sent() < buckets.count() && missing_[buckets.sent()] == 0) {
    buckets.send_next();
  }
}

// The model's collectives are a clock that all ranks share. A gradient that misses its bucket is
// put aside, so a wrong plan costs only time.
void Reducer::send_what_is_due() {
  const std::lock_guard lock(mutex_);
  const at::NoGradGuard no_grad;
  Buckets& buckets = step_->buckets;
  while (buckets.sent() < std::ssize(due_after_) && due_after_[buckets.sent()] <= collectives_) {
    buckets.send_next();
  }
  ++collectives_;
}

void Reducer::take_stray_gradients(bool from_backward) {
  const at::NoGradGuard no_grad;
  for (int index = 0; index < parameters_.count(); ++index) {
    at::Tensor& grad = parameters_.tensor(index).mutable_grad();
    if (!grad.defined() || !gradients_.exchange().layout().covers(index)) continue;
    const at::Tensor external = std::exchange(grad, {}).detach();
    if (from_backward) {
      step_->arrivals[index] = ++arrived_;
      add(index, external, scale_);
    } else {
      step_->external_grads.emplace_back(index, external);
      add_global(index, external);
    }
  }
  step_->buckets.write_all();
}

Reducer::Outcome Reducer::finish() {
  watch_parameters();  // Also on a rank that has run no backward.
  take_stray_gradients(/*from_backward=*/false);
  const at::NoGradGuard no_grad;
  Outcome outcome = std::move(*step_);
  step_.reset();
  while (outcome.buckets.sent() < outcome.buckets.count()) outcome.buckets.send_next();
  outcome.buckets.join();

  const bool can_overlap = collectives_ > 0 && gradients_.exchange().overlaps();
  if (!can_overlap || std::ranges::equal(outcome.full_after, due_after_, std::less_equal())) {
    outcome.full_after.clear();
  }
  return outcome;
}

std::vector<int> Reducer::publish(const Group& group, Outcome& outcome,
                                  std::span<const std::uint8_t> agreed_uses) {
  const at::NoGradGuard no_grad;
  const std::map<int, at::Tensor> standalone = outcome.buckets.add_spills(group, agreed_uses);
  std::vector<int> used;
  for (int index = 0; index < parameters_.count(); ++index) {
    if (agreed_uses[index] == Buckets::Unused) continue;
    used.push_back(index);
    if (!standalone.contains(index)) gradients_.publish(index);
  }
  for (const auto& [index, gradient] : standalone) {
    gradients_.publish_standalone(index, gradient);
    order_.notice_gradient(index, gradient.is_sparse());
  }
  return used;
}

void Reducer::plan(const Outcome& outcome, const Call& call) {
  planned_for_ = gradients_.exchange().block().shared_layout();
  due_after_.resize(outcome.buckets.count());
  for (std::size_t bucket = 0; bucket < outcome.full_after.size(); ++bucket) {
    due_after_[bucket] = std::max(due_after_[bucket], outcome.full_after[bucket]);
  }
  due_after_ = group_.reduce(std::move(due_after_), ReduceOp::Max, call);
}

}  // namespace allstep::detail
