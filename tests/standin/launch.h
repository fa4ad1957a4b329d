#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string_view>
#include <vector>

#include "tests/standin/device.h"

namespace allstep::standin {

/// One operator on the current stream. It runs in the calling thread, on CPU tensors that share the
/// device's bytes, once the collectives that the stream waits for have ended.
class Launch {
 public:
  /// `name` has to be null-terminated, and to last.
  explicit Launch(std::string_view name, int stream = this_thread().stream);

  /// Throws if another stream may still be using the tensor.
  at::Tensor on_host(const at::Tensor& tensor, bool writes);
  at::Tensor to_device(const at::Tensor& result);
  /// Gives the tensors that were written the shapes that the operator gave their CPU forms.
  void write_back();

  const Toucher& toucher() const { return toucher_; }

 private:
  void touch(const at::Tensor& tensor, bool writes) const;

  Toucher toucher_;
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

/// Checks the devices of an operator's arguments as CUDA does, and runs `kernel` on their CPU forms
/// as one launch. Without a `kernel`, the operator's own for CPUs runs.
void launch_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                    const c10::KernelFunction* kernel);

/// Makes a function on CPU tensors a kernel of the device, for an operator that CPUs lack:
///
///   TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
///     library.impl("batch_norm_stats", on_host<batch_norm_stats>());
///   }
///
/// The function has the operator's signature. It may write arguments that the schema marks so, and
/// those named running_mean and running_var.
template <auto Function>
struct OnHost {
  static void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    static const auto kernel = c10::KernelFunction::makeFromUnboxedRuntimeFunction(Function);
    launch_on_host(op, stack, &kernel);
  }
};

template <auto Function>
torch::CppFunction on_host() {
  return torch::CppFunction::makeFromBoxedFunction<&OnHost<Function>::call>();
}

/// Keeps the storage's content, and never shrinks it.
void grow_storage(const c10::Storage& storage, std::size_t bytes);

/// Gives each operator that has a CPU kernel, and none for the device yet, that one.
void register_cpu_kernels();

}  // namespace allstep::standin
