#include "tests/standin/launch.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "tests/standin/device.h"
#include "tests/standin/generator.h"

namespace allstep::standin {
namespace {

/// From a tensor's first element to its last.
std::size_t extent_of(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

at::Tensor host_alias(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.nbytes() == 0 || device().memory.holds(storage.data()),
              "an illegal memory access: a tensor of the stand-in device lies in host memory");
  // Resizable, for the out= forms. Growing moves it to memory of the CPU's allocator.
  c10::Storage bytes(c10::Storage::use_byte_size_t(), storage.nbytes(),
                     at::DataPtr(device().memory.on_host(storage.data()), at::kCPU),
                     c10::GetCPUAllocator(), /*resizable=*/true);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(bytes), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::SparseTensorImpl& sparse_parts(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

template <typename Convert>
at::Tensor convert_sparse(const at::Tensor& tensor, const Convert& convert) {
  const at::Tensor values = convert(sparse_parts(tensor).values());
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      tensor.sparse_dim(), tensor.dense_dim(), tensor.sizes(),
      convert(sparse_parts(tensor).indices()), values, values.options().layout(at::kSparse),
      tensor.is_coalesced());
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// Whether an operator replaces an argument without reading it.
bool is_overwritten(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  static const std::set<std::string> replacing{"aten::_foreach_copy_", "aten::_foreach_zero_",
                                               "aten::fill_", "aten::zero_"};
  return is_written(argument) && (argument.is_out() || replacing.contains(schema.name()));
}

std::int64_t bytes_in(const c10::IValue& value) {
  std::int64_t bytes = 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) bytes += bytes_in(item);
  } else if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.device().type() != kType || tensor.is_sparse() || tensor.numel() == 0) return 0;
    bytes = std::min(tensor.nbytes(), extent_of(tensor));
  }
  return bytes;
}

/// What a kernel that passes over each of its arguments once would read and write.
std::int64_t traffic_of(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& given) {
  // Fused updates write the gradients only if they divide them.
  const std::optional<int> scale = schema.argumentIndexWithName("grad_scale");
  const bool keeps_grads = scale && bytes_in(given[*scale]) == 0;
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < given.size(); ++index) {
    const c10::Argument& argument = schema.arguments()[index];
    const bool writes = is_written(argument) && !(keeps_grads && argument.name() == "grads");
    bytes += bytes_in(given[index]) * (writes && !is_overwritten(schema, argument) ? 2 : 1);
  }
  return bytes;
}

/// CUDA computes an elementwise operator in one type, which its operands with dimensions decide. It
/// rounds a device's operand without dimensions to that type first, where CPUs keep it wide.
void round_scalar_operands(const c10::OperatorHandle& op, const std::vector<c10::IValue>& given,
                           c10::IValue* on_host) {
  if (!op.hasTag(at::Tag::pointwise)) return;
  const auto floats_on_device = [&](std::size_t index) {
    return given[index].isTensor() && bytes_in(given[index]) > 0 &&
           given[index].toTensor().is_floating_point() && !op.schema().arguments()[index].is_out();
  };
  std::optional<at::ScalarType> type;
  for (std::size_t index = 0; index < given.size(); ++index) {
    if (!floats_on_device(index) || given[index].toTensor().dim() == 0) continue;
    const at::ScalarType own = given[index].toTensor().scalar_type();
    type = type ? c10::promoteTypes(*type, own) : own;
  }
  for (std::size_t index = 0; type && index < given.size(); ++index) {
    if (floats_on_device(index) && given[index].toTensor().dim() == 0) {
      on_host[index] = on_host[index].toTensor().to(*type);
    }
  }
}

/// A boxed call whose arguments are being moved to the host, and what CUDA would make of them.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, Launch& launch) : op_(op), launch_(launch) {}

  c10::IValue on_host(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) return single(value.toTensor(), argument);
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (argument.name() == "generator") return draw_from(value.toOptional<at::Generator>());
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isNone()) {
        list.push_back(item);
      } else if (value.isTensorList()) {
        list.push_back(on_device(item.toTensor(), argument));
      } else {
        list.push_back(index(item.toTensor()));
      }
    }
    return list;
  }

  c10::DispatchKey key() const {
    return sparse_ ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
  }

  /// Whether the host needs the result, or its size.
  bool block_the_host() const {
    if (op_.schema().name() == "aten::index") return waits_;
    return waits_ || op_.hasTag(at::Tag::dynamic_output_shape) ||
           op_.hasTag(at::Tag::data_dependent_output);
  }

 private:
  at::Tensor single(const at::Tensor& tensor, const c10::Argument& argument) {
    static const std::set<std::string> always_on_host{"scalars", "lr"};
    static const std::set<std::string> read_by_host{"aten::masked_fill_", "aten::index_fill_"};
    const std::string& name = op_.schema().name();
    if (tensor.defined() && tensor.is_cpu()) {
      const bool takes_scalars =
          !name.starts_with("aten::_fused_") && !name.starts_with("aten::_amp_");
      if (always_on_host.contains(argument.name()) ||
          (tensor.dim() == 0 && takes_scalars && !is_written(argument))) {
        return tensor;
      }
    }
    waits_ |= argument.name() == "value" && read_by_host.contains(name);
    return on_device(tensor, argument);
  }

  at::Tensor on_device(const at::Tensor& tensor, const c10::Argument& argument) {
    if (!tensor.defined()) return tensor;
    TORCH_CHECK(tensor.device().type() == kType,
                "Expected all tensors to be on the same device, but got ", argument.name(), " on ",
                tensor.device(), ", different from other tensors on ", only_device(), " (in ",
                op_.schema().name(), ")");
    sparse_ |= tensor.is_sparse();
    // The schemas of batch normalisation do not say that it writes these.
    return launch_.on_host(tensor, is_written(argument) || argument.name().starts_with("running_"));
  }

  /// CUDA copies an index from the host with a blocking copy, and turns a mask into positions.
  at::Tensor index(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    waits_ |= tensor.is_cpu() || tensor.scalar_type() == at::kBool;
    return tensor.is_cpu() ? tensor : launch_.on_host(tensor, /*writes=*/false);
  }

  const c10::OperatorHandle& op_;
  Launch& launch_;
  bool sparse_ = false;
  bool waits_ = false;
};

c10::IValue result_on_device(Launch& launch, const c10::IValue& value) {
  if (value.isTensor()) return launch.to_device(value.toTensor());
  if (!value.isTensorList()) return value;
  std::vector<at::Tensor> tensors = value.toTensorVector();
  for (at::Tensor& tensor : tensors) tensor = launch.to_device(tensor);
  return tensors;
}

}  // namespace

Launch::Launch(std::string_view name, int stream) {
  ThreadState& thread = this_thread();
  thread.launches = true;
  thread.polls = 0;
  Moment moment = device().streams.launch(stream);
  moment.await();
  toucher_ = {name, stream, std::move(moment.clock)};
  // .item() is a host wait, and nothing else.
  if (name != "aten::_local_scalar_dense") device().launches.add(name);
}

void Launch::touch(const at::Tensor& tensor, bool writes) const {
  if (tensor.numel() == 0) return;
  const auto race =
      device().memory.touch(tensor.const_data_ptr(), extent_of(tensor), writes, toucher_);
  TORCH_CHECK(!race, *race);
}

at::Tensor Launch::on_host(const at::Tensor& tensor, bool writes) {
  at::Tensor alias;
  if (tensor.is_sparse()) {
    alias = convert_sparse(tensor, [&](const at::Tensor& part) { return on_host(part, false); });
  } else {
    alias = host_alias(tensor);
    touch(tensor, writes);
  }
  if (writes) written_.emplace_back(tensor, alias);
  return alias;
}

at::Tensor Launch::to_device(const at::Tensor& result) {
  if (!result.defined()) return result;
  if (result.is_sparse()) {
    return convert_sparse(result, [&](const at::Tensor& part) { return to_device(part); });
  }
  at::Tensor copy = at::detail::empty_strided_generic(
      result.sizes(), result.strides(), c10::GetAllocator(kType),
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), result.scalar_type());
  if (copy.numel() == 0) return copy;
  touch(copy, /*writes=*/true);
  device().bytes_moved += copy.nbytes();
  std::memcpy(device().memory.on_host(copy.data_ptr()), result.const_data_ptr(), extent_of(copy));
  return copy;
}

void Launch::write_back() {
  for (const auto& [tensor, alias] : written_) {
    if (tensor.is_sparse()) {
      at::SparseTensorImpl& parts = sparse_parts(tensor);
      parts.raw_resize_(alias.sparse_dim(), alias.dense_dim(), alias.sizes());
      parts.set_indices_and_values_unsafe(to_device(sparse_parts(alias).indices()),
                                          to_device(sparse_parts(alias).values()));
      parts.set_coalesced(alias.is_coalesced());
      continue;
    }
    const c10::Storage& bytes = alias.storage();
    const bool moved = bytes.data() != device().memory.on_host(tensor.storage().data());
    if (!moved && alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) continue;
    if (moved) {
      grow_storage(tensor.storage(), bytes.nbytes());
      std::memcpy(device().memory.on_host(tensor.storage().data()), bytes.data(), bytes.nbytes());
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                        alias.storage_offset());
    touch(tensor, /*writes=*/true);
  }
}

void launch_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                    const c10::KernelFunction* kernel) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  const std::size_t first = stack->size() - schema.arguments().size();
  const std::vector<c10::IValue> given(stack->begin() + first, stack->end());

  Launch launch(schema.name());
  Arguments arguments(op, launch);
  for (std::size_t index = 0; index < given.size(); ++index) {
    (*stack)[first + index] = arguments.on_host(given[index], schema.arguments()[index]);
  }
  round_scalar_operands(op, given, stack->data() + first);
  const c10::DispatchKeySet keys(arguments.key());
  kernel != nullptr ? kernel->callBoxed(op, keys, stack) : op.redispatchBoxed(keys, stack);
  launch.write_back();
  device().bytes_moved += traffic_of(schema, given);

  for (std::size_t index = first; const c10::Argument& result : schema.returns()) {
    const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return is_written(result) && is_written(argument) &&
             *argument.alias_info() == *result.alias_info();
    });
    c10::IValue& value = (*stack)[index++];
    value = same != schema.arguments().end() ? given[same - schema.arguments().begin()]
                                             : result_on_device(launch, value);
  }
  if (arguments.block_the_host()) device().wait_for_current_stream();
}

void grow_storage(const c10::Storage& storage, std::size_t bytes) {
  if (bytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  at::DataPtr larger = c10::GetAllocator(kType)->allocate(bytes);
  if (storage.nbytes() > 0) {
    c10::GetAllocator(kType)->copy_data(larger.get(), storage.data(), storage.nbytes());
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

}  // namespace allstep::standin
