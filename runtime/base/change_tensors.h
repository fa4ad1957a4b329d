#pragma once

#include <allstep/value.h>
#include <c10/core/InferenceMode.h>

#include <functional>
#include <type_traits>
#include <variant>
#include <vector>

namespace allstep::detail {

/// The same nest, with what `change` makes of each tensor.
inline Value change_tensors(const Value& value,
                            const std::function<at::Tensor(const at::Tensor&)>& change) {
  return std::visit(
      [&]<typename Kind>(Kind content) -> Value {  // NOLINT(performance-unnecessary-value-param)
        if constexpr (std::is_same_v<Kind, at::Tensor>) {
          return change(content);
        } else if constexpr (std::is_same_v<Kind, Dict>) {
          for (auto& [key, field] : content) field = change_tensors(field, change);
          return content;
        } else if constexpr (std::is_base_of_v<std::vector<Value>, Kind>) {
          for (Value& item : content) item = change_tensors(item, change);
          return content;
        } else {
          return value;
        }
      },
      value.variant());
}

/// The same nest with a copy of each tensor, where it was or on the CPU.
inline Value cloned(const Value& value, bool to_cpu) {
  return change_tensors(value, [to_cpu](const at::Tensor& tensor) {
    const c10::InferenceMode ordinary(false);
    return to_cpu && !tensor.is_cpu() ? tensor.detach().cpu() : tensor.detach().clone();
  });
}

}  // namespace allstep::detail
