// Autocast, with the lists of operators that LibTorch has for CUDA.

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>
#include <string>

#include "tests/standin/device.h"

namespace allstep::standin {
namespace {

enum class Cast : std::uint8_t { Lower, Float, Widest };

template <Cast Policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments(stack->end() - op.schema().arguments().size(), stack->end());
  at::ScalarType type =
      Policy == Cast::Float ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (const c10::IValue& value : arguments) {
    if (Policy == Cast::Widest && value.isTensor()) {
      type = at::autocast::prioritize(type, value.toTensor(), kType);
    }
  }
  for (c10::IValue& value : arguments) {
    if (value.isTensor()) {
      value = at::autocast::cached_cast(type, value.toTensor(), kType);
    } else if (value.isTensorList()) {
      value = at::autocast::cached_cast(type, at::TensorList(value.toTensorVector()), kType);
    }
  }
  op.callBoxed(stack);
}

/// `entry` is "name" or "name, overload".
template <Cast Policy>
void add_cast(torch::Library& library, std::string entry) {
  if (const auto comma = entry.find(", "); comma != std::string::npos) entry.replace(comma, 2, ".");
  library.impl(entry.c_str(), torch::CppFunction::makeFromBoxedFunction<cast_and_call<Policy>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

#define TO_LOWER(...) add_cast<Cast::Lower>(library, #__VA_ARGS__);
#define TO_FLOAT(...) add_cast<Cast::Float>(library, #__VA_ARGS__);
#define TO_WIDEST(...) add_cast<Cast::Widest>(library, #__VA_ARGS__);

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  AT_FORALL_LOWER_PRECISION_FP(TO_LOWER)
  AT_FORALL_FP32(TO_FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(TO_FLOAT)
  AT_FORALL_PROMOTE(TO_WIDEST)
}

}  // namespace allstep::standin
