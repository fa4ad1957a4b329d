// The operators that do not simply run their CPU kernel, and the table of those that do.

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <set>

#include "tests/standin/device.h"
#include "tests/standin/generator.h"
#include "tests/standin/launch.h"

namespace allstep::standin {
namespace {

using at::Tensor;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

at::ScalarType checked_type(std::optional<at::ScalarType> type, std::optional<at::Device> where) {
  TORCH_CHECK(!where || where->index() <= 0, "invalid device ordinal: ", *where);
  return c10::dtype_or_default(type);
}

Tensor empty_on_device(at::IntArrayRef size, std::optional<at::ScalarType> type,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> where,
                       std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, c10::GetAllocator(kType), kDeviceKeys,
                                   checked_type(type, where), format);
}

Tensor empty_strided_on_device(at::IntArrayRef size, at::IntArrayRef strides,
                               std::optional<at::ScalarType> type,
                               std::optional<at::Layout> /*layout*/,
                               std::optional<at::Device> where, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(size, strides, c10::GetAllocator(kType), kDeviceKeys,
                                           checked_type(type, where));
}

const Tensor& resize_on_device(const Tensor& self, at::IntArrayRef size,
                               std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) {
    grow_storage(self.storage(), at::detail::computeStorageNbytesContiguous(size, self.itemsize(),
                                                                            self.storage_offset()));
  }
  return at::native::resize_(self, size, format);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() == 0) return target;
  const Tensor& host = source.is_cpu() ? source : target;
  const bool pinned = host.is_cpu() && device().pinned.holds(host.const_data_ptr());
  Launch launch("aten::copy_");
  if (source.is_cpu() && pinned) {
    device().pinned.deliver(launch.toucher().clock, source.const_data_ptr());
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Tensor from = source.is_cpu() ? source : launch.on_host(source, /*writes=*/false);
  const Tensor to = target.is_cpu() ? target : launch.on_host(target, /*writes=*/true);
  // CUDA stages pageable memory on its way to the device, but has to block in order to write it.
  const bool queued = non_blocking && (source.is_cpu() || (pinned && target.is_contiguous()));
  if (host.is_cpu() && !queued) device().wait_for_current_stream();
  to.copy_(from);
  device().bytes_moved +=
      (source.is_cpu() ? 0 : source.nbytes()) + (target.is_cpu() ? 0 : target.nbytes());
  if (target.is_cpu() && queued) {
    device().pinned.withhold({static_cast<std::byte*>(target.data_ptr()), target.nbytes()},
                             launch.toucher());
  }
  return target;
}

void record_stream(Tensor& self, at::Stream stream) {
  device().memory.record_stream(self.storage().data(), static_cast<int>(stream.id()));
}

/// What lets `module.to(device)` keep its parameters.
bool can_swap_data(const Tensor& self, const Tensor& other) {
  return self.layout() == other.layout() && !self.is_meta() && !other.is_meta();
}

/// CUDA refuses a value that the type cannot hold, where CPUs store infinity.
Tensor& fill_checked(Tensor& self, const at::Scalar& value) {
  if (self.scalar_type() == at::kHalf) value.toHalf();
  if (self.scalar_type() == at::kFloat) value.toFloat();
  return self.fill_(value);
}

/// The one random operator that takes no generator.
std::tuple<Tensor, Tensor> dropout_with_mask(const Tensor& input, double p,
                                             std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - p, draw_from(std::nullopt));
  return {input * mask * (p == 1 ? 0 : 1 / (1 - p)), mask};
}

void run_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  launch_on_host(op, stack, nullptr);
}

/// For a kernel that touches no element itself, and so works on any device's tensors.
template <c10::DispatchKey Key>
void pass_through(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(Key), stack);
}

bool same_geometry(const Tensor& one, const Tensor& other) {
  if (one.sizes() != other.sizes()) return false;
  for (std::int64_t dim = 0; dim < one.dim(); ++dim) {
    if (one.size(dim) > 1 && one.stride(dim) != other.stride(dim)) return false;
  }
  return true;
}

/// Whether CUDA could do a call's lists of tensors with one kernel.
bool lists_are_alike(const c10::OperatorHandle& op, const Stack& stack) {
  const auto& arguments = op.schema().arguments();
  const bool converts = op.schema().name() == "aten::_foreach_copy_";
  std::vector<Tensor> first;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& value = stack[stack.size() - arguments.size() + index];
    // A factor on the device must have the lists' type.
    if (value.isTensor() && arguments[index].name() == "other" && !value.toTensor().is_cpu() &&
        !first.empty() && value.toTensor().scalar_type() != first[0].scalar_type()) {
      return false;
    }
    if (!value.isTensorList() || arguments[index].name() == "state_steps") continue;
    const std::vector<Tensor> list = value.toTensorVector();
    if (first.empty()) first = list;
    for (std::size_t place = 0; place < std::min(list.size(), first.size()); ++place) {
      const Tensor& tensor = list[place];
      if (tensor.device().type() != kType || tensor.is_sparse() ||
          tensor.scalar_type() != (converts ? list : first)[0].scalar_type() ||
          !tensor.is_non_overlapping_and_dense() || !same_geometry(tensor, first[place])) {
        return false;
      }
    }
  }
  return true;
}

void run_foreach(const c10::OperatorHandle& op, Stack* stack) {
  // The slow path launches an operator for each tensor.
  lists_are_alike(op, *stack) ? run_cpu_kernel(op, stack)
                              : pass_through<c10::DispatchKey::CPU>(op, stack);
}

void run_fused_update(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(lists_are_alike(op, *stack), op.schema().name(),
              ": params, grads and moments must have same dtype, device, and layout");
  run_cpu_kernel(op, stack);
}

template <void (*Function)(const c10::OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Function>();
}

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

std::optional<torch::CppFunction> dense_kernel(const c10::OperatorHandle& op) {
  // These are one kernel on CUDA, and choose among others on CPUs.
  static const std::set<std::string> composed{"aten::convolution", "aten::_convolution",
                                              "aten::convolution_backward"};
  static const std::set<std::string> fused{"aten::_fused_adam_", "aten::_fused_adamw_",
                                           "aten::_fused_sgd_", "aten::_fused_adagrad_"};
  const auto& [name, overload] = op.operator_name();
  if (name.starts_with("aten::_foreach_") && !overload.ends_with("out"))
    return boxed<run_foreach>();
  if (composed.contains(name) && overload.empty()) return boxed<run_cpu_kernel>();
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) return std::nullopt;
  if (fused.contains(name)) return boxed<run_fused_update>();
  if (is_view(op.schema()) || name == "aten::is_set_to" ||
      (name == "aten::set_" && !overload.empty())) {
    return boxed<pass_through<c10::DispatchKey::CPU>>();
  }
  return boxed<run_cpu_kernel>();
}

torch::CppFunction sparse_kernel(const c10::OperatorHandle& op) {
  static const std::set<std::string> structural{"_sparse_coo_tensor_with_dims",
                                                "_sparse_coo_tensor_with_dims_and_tensors",
                                                "_coalesced_",
                                                "_dimI",
                                                "_dimV",
                                                "_nnz",
                                                "clone",
                                                "copy_",
                                                "copy_sparse_to_sparse_",
                                                "dense_dim",
                                                "empty",
                                                "empty_like",
                                                "is_coalesced",
                                                "resize_as_sparse_",
                                                "sparse_dim",
                                                "sparse_resize_",
                                                "sparse_resize_and_clear_"};
  return is_view(op.schema()) || structural.contains(op.schema().name().substr(6))
             ? boxed<pass_through<c10::DispatchKey::SparseCPU>>()
             : boxed<run_cpu_kernel>();
}

torch::Library& lasting_library(c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

}  // namespace

void register_cpu_kernels() {
  static torch::Library& dense = lasting_library(c10::DispatchKey::PrivateUse1);
  static torch::Library& sparse = lasting_library(c10::DispatchKey::SparsePrivateUse1);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const std::string full = c10::toString(name);
    if (op->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) {
      sparse.impl(full.c_str(), sparse_kernel(*op));
    }
    if (op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    if (auto kernel = dense_kernel(*op)) dense.impl(full.c_str(), std::move(*kernel));
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty_on_device);
  library.impl("empty_strided", empty_strided_on_device);
  library.impl("resize_", resize_on_device);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("fill_.Scalar", on_host<fill_checked>());
  library.impl("native_dropout", on_host<dropout_with_mask>());
}

// It has no formula, which autograd would warn of.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

// For operators of other libraries, such as torchvision's.
TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_cpu_kernel>()); }

}  // namespace allstep::standin
