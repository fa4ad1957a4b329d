#include "runtime/reducer/gradients.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/stack.h>

#include "runtime/base/tensor_parts.h"
#include "runtime/reducer/weight_block.h"

namespace allstep::detail {
namespace {

std::uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

}  // namespace

Gradients::Gradients(const TrainingContext& context, const Parameters& parameters,
                     LazyGradient::Raise raise)
    : context_(context), parameters_(parameters), raise_(raise) {}

void Gradients::set_exchange(std::shared_ptr<Exchange> exchange) {
  slots_.resize(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    if (const auto lazy = shown_lazy(index); lazy && !lazy->can_be_read()) grad(index).reset();
    if (const auto lazy = slots_[index].lazy.lock()) lazy->release(/*keep_value=*/true);
    const Slot& old = slots_[index];
    slots_[index] =
        Slot{.standalone = old.standalone, .version = old.version, .outside = old.outside};
  }
  exchange_ = std::move(exchange);
}

bool Gradients::shows_view(int index) const {
  const at::Tensor& shown = grad(index);
  return shown.defined() && shown.has_storage() &&
         shown.storage().unsafeGetStorageImpl() == slots_[index].view._unsafe_get_target() &&
         shown.const_data_ptr() == exchange_->block().address(index) &&
         same_memory_order(exchange_->block().view(index), shown);
}

bool Gradients::shows_standalone(int index) const {
  return grad(index).defined() &&
         grad(index).unsafeGetTensorImpl() == slots_[index].standalone._unsafe_get_target();
}

bool Gradients::is_standalone(int index) const {
  const Layout& layout = exchange_->layout();
  return grad(index).defined() &&
         (layout.leaves_out(index) || (layout.has(index) && grad(index).is_sparse()));
}

Gradients::Split Gradients::split(const std::vector<int>& indices) const {
  Split split;
  for (const int index : indices) {
    (is_standalone(index) ? split.standalone : split.bucketed).push_back(index);
  }
  return split;
}

std::shared_ptr<LazyGradient> Gradients::shown_lazy(int index) const {
  auto lazy = LazyGradient::of(grad(index));
  return lazy && lazy == slots_[index].lazy.lock() ? lazy : nullptr;
}

bool Gradients::shows_any() const {
  for (int index = 0; index < std::ssize(slots_); ++index) {
    if (shows_view(index) || shown_lazy(index) || shows_standalone(index)) return true;
  }
  return false;
}

bool Gradients::intercept(int index, const at::Tensor& gradient) {
  const Source source = context_.backwards_running > 0 ? Source::OtherReplica : Source::Unknown;
  const auto lazy = shown_lazy(index);
  const bool is_first = lazy ? !lazy->edits().extra.defined() : !grad(index).defined();
  const bool taken = lazy && !at::GradMode::is_enabled() && lazy->add(gradient);
  Source& outside = slots_[index].outside;
  const bool stays_apart = (is_first || outside == source) && (!lazy || taken);
  outside = stays_apart ? source : Source::Unknown;
  return taken;
}

void Gradients::release(int index) {
  Slot& slot = slots_[index];
  if (const auto lazy = slot.lazy.lock(); lazy && !shown_lazy(index)) {
    lazy->release(/*keep_value=*/true);
    slot.lazy.reset();
  }
  if (const auto storage = slot.view.lock(); storage && !shows_view(index)) {
    give_own_memory(*storage);
    slot.view.reset();
  }
}

std::vector<GradState> Gradients::inspect() {
  slots_.resize(parameters_.count());
  std::vector<GradState> all(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    Slot& slot = slots_[index];
    slot.withdrawn.reset();
    release(index);
    const at::Tensor& shown = grad(index);
    if (!shown.defined()) continue;
    GradState& state = all[index];
    state.defined = true;
    if (shows_view(index)) {
      state.in_bucket = true;
      state.untouched = version_of(shown) == slot.version;
      if (slot.outside != Source::None) state.external_grad = shown;
      continue;
    }
    if (const auto lazy = shown_lazy(index)) {
      LazyGradient::Edits edits = lazy->edits();
      state.in_bucket = state.untouched = !edits.overwritten;
      state.extra = std::move(edits.extra);
    } else {
      // Another parameter's gradient is about to change, and this one must not.
      state.extra = LazyGradient::of(shown) ? shown.clone() : shown.detach();
      state.is_summed = shows_standalone(index) && slot.outside == Source::None;
      state.untouched = state.is_summed && version_of(shown) == slot.version;
    }
    state.is_partial = state.extra.defined() && slot.outside == Source::OtherReplica;
    if (!state.is_partial) state.external_grad = state.extra;
  }
  return all;
}

// zero_grad() may have left zeros, which only their values tell from an earlier step's gradients.
bool Gradients::hold_values(const std::vector<GradState>& grads) const {
  std::vector<at::Tensor> any;
  for (int index = 0; index < std::ssize(grads); ++index) {
    const GradState& own = grads[index];
    if (own.extra.defined()) any.push_back(dense_parts(own.extra).back().any());
    if (own.in_bucket && exchange_->layout().has(index))
      any.push_back(exchange_->block().view(index).any());
  }
  return !any.empty() && at::stack(any).any().item<bool>();
}

void Gradients::withdraw() {
  for (int index = 0; index < parameters_.count(); ++index) {
    Slot& slot = slots_[index];
    slot.outside = Source::None;
    // What is frozen and that the layout does not cover is none of ours.
    if (!exchange_->layout().covers(index) && !parameters_.tensor(index).requires_grad()) continue;
    const auto lazy = shown_lazy(index);
    if (lazy) lazy->release(/*keep_value=*/false);
    if (lazy || shows_view(index)) slot.withdrawn = grad(index);
    grad(index).reset();
  }
}

void Gradients::abandon(int index) {
  slots_[index].withdrawn.reset();
  release(index);
}

void Gradients::show_lazy(int index) {
  grad(index) = LazyGradient::make(exchange_, index, raise_);
  slots_[index].lazy = LazyGradient::of(grad(index));
}

void Gradients::publish(int index) {
  Slot& slot = slots_[index];
  if (slot.withdrawn.defined()) grad(index) = std::exchange(slot.withdrawn, {});
  slot.outside = Source::None;
  if (const auto lazy = shown_lazy(index)) return lazy->reset(exchange_, index);
  if (exchange_->sharded()) return show_lazy(index);
  if (!shows_view(index)) {
    // A new tensor each time, so that it shows whether the user has kept the last.
    grad(index) = exchange_->block().new_view(index);
    slot.view = grad(index).storage().getWeakStorageImpl();
  }
  slot.version = version_of(grad(index));
}

void Gradients::publish_standalone(int index, const at::Tensor& gradient) {
  abandon(index);
  Slot& slot = slots_[index];
  grad(index) = gradient;
  slot.standalone = gradient.getIntrusivePtr();
  slot.version = version_of(gradient);
  slot.outside = Source::None;
}

// Like the division of a bucket, this one is no write that `untouched` should tell of.
void Gradients::divide_standalone(int index, const at::Tensor& divisor) {
  const at::Tensor values = dense_parts(grad(index)).back().variable_data();
  values.div_(unrounded(divisor, values));
}

void Gradients::adopt(int index, const GradState& state) {
  const at::Tensor& view = exchange_->block().view(index);
  if (!state.in_bucket && !(state.extra.defined() && !exchange_->sharded())) view.zero_();
  if (state.extra.defined() && exchange_->sharded()) {
    const at::Tensor ordered = view.new_empty_strided(view.sizes(), view.strides());
    store_alone({state.extra, ordered}, {});
    const Slice own = exchange_->slice(index);
    exchange_->gradient(index).add_(ordered.as_strided({own.count}, {1}, own.begin));
  } else if (state.extra.defined()) {
    store_alone({state.extra, view, state.in_bucket}, {});
  }
  publish(index);
}

bool Gradients::make_lazy(const std::vector<int>& indices) {
  for (const int index : indices) {
    if (!shows_view(index)) continue;
    const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> view(
        grad(index).getIntrusivePtr());
    show_lazy(index);
    if (auto kept = view.lock()) {
      grad(index) = at::Tensor(std::move(kept));
      return false;
    }
  }
  return true;
}

void Gradients::refresh(const std::vector<int>& indices) {
  for (const int index : indices) {
    if (const auto lazy = shown_lazy(index)) lazy->reset(exchange_, index);
  }
}

void Gradients::discard() {
  for (int index = 0; index < parameters_.count(); ++index) grad(index).reset();
}

}  // namespace allstep::detail
