#include "runtime/replica/dropout_watch.h"

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <mutex>
#include <set>
#include <string_view>
#include <vector>

namespace allstep::detail {
namespace {

/// LibTorch's callbacks are plain functions, which can reach nothing but globals.
struct Watchers {
  std::recursive_mutex mutex;
  std::vector<const std::function<void()>*> functions;
  at::CallbackHandle handle = 0;
};

Watchers& watchers() {
  static auto* const all = new Watchers;  // A replica may outlive static objects.
  return *all;
}

bool draws_a_mask(const at::RecordFunction& operation) {
  static const std::set<std::string_view> with_dropout{"aten::scaled_dot_product_attention",
                                                       "aten::lstm", "aten::gru", "aten::rnn_tanh",
                                                       "aten::rnn_relu"};
  const std::string_view name = operation.name();
  if (name == "CompiledFunction") return true;
  if (name.find("dropout") == std::string_view::npos && !with_dropout.contains(name)) return false;
  const std::optional<c10::FunctionSchema> schema = operation.operator_schema();
  bool drops = false;
  for (std::size_t index = 0; schema && index < operation.inputs().size(); ++index) {
    const std::string& argument = schema->arguments().at(index).name();
    const c10::IValue& value = operation.inputs()[index];
    if (argument == "train" && value.isBool() && !value.toBool()) return false;
    if (argument == "p" || argument.starts_with("dropout"))
      drops = value.isDouble() && value.toDouble() > 0;
  }
  return drops;
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& operation) {
  if (!draws_a_mask(operation)) return nullptr;
  const std::lock_guard lock(watchers().mutex);
  for (const auto* function : watchers().functions) (*function)();
  return nullptr;
}

}  // namespace

DropoutWatch::DropoutWatch(std::function<void()> before_dropout)
    : before_dropout_(std::move(before_dropout)) {
  Watchers& all = watchers();
  const std::lock_guard lock(all.mutex);
  if (all.functions.empty()) {
    all.handle = at::addGlobalCallback(at::RecordFunctionCallback(before_operator)
                                           .needsInputs(true)
                                           .scopes({at::RecordScope::FUNCTION}));
  }
  all.functions.push_back(&before_dropout_);
}

DropoutWatch::~DropoutWatch() {
  Watchers& all = watchers();
  const std::lock_guard lock(all.mutex);
  std::erase(all.functions, &before_dropout_);
  if (all.functions.empty()) at::removeCallback(all.handle);
}

}  // namespace allstep::detail
