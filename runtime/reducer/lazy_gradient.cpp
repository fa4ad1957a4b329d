#include "runtime/reducer/lazy_gradient.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "runtime/kernels/simd.h"

namespace allstep::detail {
namespace {

// LibTorch leaves this key to libraries whose tensors get their memory on first use.
constexpr c10::DispatchKey kLazyKey = c10::DispatchKey::DeferredInit;

constexpr const char* kUnreadable =
    "allstep: this gradient is sharded across the ranks, so .grad cannot be used. Clip it with the "
    "replica's clip_grad_norm(), or turn the optimizer's sharding off.";

using Handle = std::shared_ptr<LazyGradient>;

void drop_handle(void* handle) { delete static_cast<Handle*>(handle); }

/// Views and `.data` share a tensor's storage, so that is what leads back to the gradient.
c10::Storage storage_for(Handle gradient, void* data, std::size_t bytes, at::Device device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       at::DataPtr(data, new Handle(std::move(gradient)), drop_handle, device));
  if (data == nullptr && bytes > 0) {
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        kUnreadable);
  }
  return storage;
}

at::Tensor lazy_tensor(Handle gradient, at::IntArrayRef sizes, at::IntArrayRef strides,
                       at::TensorOptions options) {
  const std::size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      storage_for(std::move(gradient), nullptr, bytes, options.device()),
      c10::DispatchKeySet({options.computeDispatchKey(), kLazyKey}), options.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

bool is_whole(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.storage().nbytes() && tensor.is_non_overlapping_and_dense();
}

void zero_lazily(const at::Tensor& tensor) {
  const Handle gradient = LazyGradient::of(tensor);
  if (gradient && is_whole(tensor)) return gradient->zero();
  if (gradient) gradient->use(tensor, /*writes=*/true);
  const c10::impl::ExcludeDispatchKeyGuard below(kLazyKey);
  tensor.zero_();
}

/// What zero_grad() and Module.to() call on the way. `to` comes back as `_to_copy` if it copies.
bool leaves_elements_alone(std::string_view name) {
  constexpr std::array<std::string_view, 11> kNames{"aten::detach",
                                                    "aten::detach_",
                                                    "aten::requires_grad_",
                                                    "aten::to",
                                                    "aten::data",
                                                    "aten::set_data",
                                                    "aten::is_leaf",
                                                    "aten::_version",
                                                    "aten::output_nr",
                                                    "aten::_fw_grad",
                                                    "aten::_has_compatible_shallow_copy_type"};
  return std::ranges::find(kNames, name) != kNames.end();
}

/// Runs an operator that would otherwise need a gradient's elements. False for any other.
bool run_without_elements(std::string_view name, c10::ArrayRef<c10::IValue> arguments,
                          torch::jit::Stack& stack) {
  if (name == "aten::zero_") {
    zero_lazily(arguments[0].toTensor());
    return true;  // Its argument is its result.
  }
  if (name == "aten::_foreach_zero_") {
    for (const at::Tensor& tensor : torch::jit::pop(stack).toTensorVector()) zero_lazily(tensor);
    return true;
  }
  if (name != "aten::_to_copy") return false;
  // A model that is moved or converted takes its gradients along.
  const at::Tensor source = arguments[0].toTensor();
  const Handle gradient = LazyGradient::of(source);
  if (!gradient || gradient->can_be_read()) return false;
  at::TensorOptions options = source.options();
  if (!arguments[1].isNone()) options = options.dtype(arguments[1].toScalarType());
  if (!arguments[3].isNone()) options = options.device(arguments[3].toDevice());
  if (!options.device().is_cpu() && !options.device().has_index()) {
    options = options.device(c10::impl::VirtualGuardImpl(options.device().type()).getDevice());
  }
  torch::jit::drop(stack, arguments.size());
  torch::jit::push(stack, lazy_tensor(gradient, source.sizes(), source.strides(), options));
  return true;
}

void run_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  const auto arguments = torch::jit::last(*stack, formals.size());
  if (run_without_elements(op.schema().name(), arguments, *stack)) return;
  if (!leaves_elements_alone(op.schema().name())) {
    for (std::size_t place = 0; place < formals.size(); ++place) {
      const c10::AliasInfo* alias = formals[place].alias_info();
      const auto use = [&](const c10::IValue& value) {
        const Handle gradient = value.isTensor() ? LazyGradient::of(value.toTensor()) : nullptr;
        if (gradient) gradient->use(value.toTensor(), alias != nullptr && alias->isWrite());
      };
      use(arguments[place]);
      if (arguments[place].isList()) std::ranges::for_each(arguments[place].toListRef(), use);
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLazyKey), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

at::Tensor LazyGradient::make(std::shared_ptr<const Exchange> exchange, int parameter,
                              Raise raise) {
  const at::Tensor like = exchange->block().view(parameter);
  const auto gradient = std::make_shared<LazyGradient>();
  gradient->reset(std::move(exchange), parameter);
  gradient->raise_ = raise;
  return lazy_tensor(gradient, like.sizes(), like.strides(), like.options());
}

std::shared_ptr<LazyGradient> LazyGradient::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kLazyKey) || !tensor.has_storage()) return nullptr;
  const at::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const Handle* handle = data.cast_context<Handle>(drop_handle);
  return handle != nullptr ? *handle : nullptr;
}

void LazyGradient::reset(std::shared_ptr<const Exchange> exchange, int parameter) {
  exchange_ = std::move(exchange);
  parameter_ = parameter;
  state_ = State::Unread;
  added_.reset();
}

void LazyGradient::release(bool keep_value) {
  if (keep_value && can_be_read()) read();
  exchange_.reset();
}

bool LazyGradient::can_be_read() const {
  if (state_ == State::Read || state_ == State::Written) return true;
  return exchange_ && (state_ == State::Zeroed || exchange_->is_readable());
}

bool LazyGradient::add(const at::Tensor& gradient) {
  if (state_ == State::Read && exchange_ && !edits().overwritten) state_ = State::Unread;
  if (state_ == State::Read || state_ == State::Written) return false;
  added_ = added_.defined() ? added_.to_dense().add(gradient.detach()) : gradient.detach();
  return true;
}

void LazyGradient::zero() {
  if (!exchange_ && copy_.defined()) {
    copy_.zero_();
    return;
  }
  state_ = State::Zeroed;
  added_.reset();
}

LazyGradient::Edits LazyGradient::edits() const {
  const bool written = state_ == State::Written ||
                       (state_ == State::Read && copy_.is_cpu() &&
                        fingerprint(copy_.const_data_ptr(), copy_.nbytes()) != fingerprint_);
  return {written || state_ == State::Zeroed, written ? copy_ : added_};
}

void LazyGradient::read() {
  if (state_ == State::Read || state_ == State::Written) return;
  const c10::InferenceMode lasting(false);
  const at::NoGradGuard no_grad;
  if (!copy_.defined()) {
    const at::Tensor& like = exchange_->block().view(parameter_);
    copy_ = at::empty_strided(like.sizes(), like.strides(), like.options());
  }
  if (state_ == State::Zeroed) {
    copy_.zero_();
  } else {
    exchange_->read(parameter_, copy_);
  }
  if (added_.defined()) copy_.add_(added_);
  state_ = state_ == State::Zeroed || added_.defined() ? State::Written : State::Read;
  added_.reset();
  if (copy_.is_cpu()) fingerprint_ = fingerprint(copy_.const_data_ptr(), copy_.nbytes());
}

void LazyGradient::use(const at::Tensor& tensor, bool writes) {
  if (!can_be_read()) raise_(kUnreadable);
  read();
  if (tensor.device() != copy_.device() || tensor.storage().nbytes() != copy_.nbytes()) {
    raise_(kUnreadable);  // It was converted while it could not be read.
  }
  if (writes) state_ = State::Written;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (storage._mutable_data_ptr_no_checks().get() == copy_.const_data_ptr()) return;
  c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
  const bool was_allowed = target.allow_tensor_metadata_change();
  target.set_allow_tensor_metadata_change(true);
  target.set_storage_keep_dtype(
      storage_for(of(tensor), copy_.data_ptr(), copy_.nbytes(), copy_.device()));
  target.set_allow_tensor_metadata_change(was_allowed);
}

}  // namespace allstep::detail
