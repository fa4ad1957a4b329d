#include "runtime/verify/dropout.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace allstep::detail {
namespace {

void run_without_dropout(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = operation.schema().arguments();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const std::string& name = arguments[index].name();
    if (name == "p" || name.starts_with("dropout")) {
      torch::jit::peek(*stack, index, arguments.size()) = 0.0;
    }
  }
  operation.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

}  // namespace

void switch_dropout_off() {
  static auto* const kernels =
      new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  using Key = c10::DispatchKey;
  for (const char* name :
       {"dropout", "dropout_", "feature_dropout", "feature_dropout_", "alpha_dropout",
        "alpha_dropout_", "feature_alpha_dropout", "feature_alpha_dropout_",
        "scaled_dot_product_attention", "lstm.input", "lstm.data", "gru.input", "gru.data",
        "rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"}) {
    for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradPrivateUse1}) {
      kernels->impl(
          name,
          torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<run_without_dropout>()));
    }
  }
}

}  // namespace allstep::detail
