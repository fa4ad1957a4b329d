#include "runtime/verify/forward_log.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <allstep/gather.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_set>

#include "common/text.h"

namespace allstep::detail {

void ForwardLog::add_tensor(const std::string& name, const std::string& source,
                            const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach().to(at::kDouble).nan_to_num(0, 0, 0);
  const at::Tensor count = at::scalar_tensor(values.numel(), values.options());
  const at::Tensor sums =
      at::stack({count, values.sum(), values.abs().sum(), values.square().sum()}).cpu();
  notice_type(tensor.scalar_type());
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = sums_.try_emplace(concat(name, kSourceSeparator, source), sums);
  if (is_new) return order_.push_back(entry->first);
  entry->second = entry->second + sums;
}

void ForwardLog::set_attribute(const std::string& name, double value) {
  const std::lock_guard lock(mutex_);
  attributes_[name] = at::scalar_tensor(value, at::kDouble);
}

void ForwardLog::set_generator(const std::string& name, double checksum) {
  const std::lock_guard lock(mutex_);
  generators_[name] = at::scalar_tensor(checksum, at::kDouble);
}

void ForwardLog::notice_type(at::ScalarType type) {
  const std::lock_guard lock(mutex_);
  epsilon_ = std::max(epsilon_, epsilon_of(type));
}

void ForwardLog::notice_loss(const at::Tensor& loss) {
  if (!loss.defined() || !loss.grad_fn()) return;
  std::unordered_set<const torch::autograd::Node*> met;
  for (std::vector<const torch::autograd::Node*> open{loss.grad_fn().get()}; !open.empty();) {
    const torch::autograd::Node* node = open.back();
    open.pop_back();
    for (std::uint32_t index = 0; index < node->num_inputs(); ++index) {
      const auto& input = node->input_metadata(index);
      if (!input.was_default_constructed()) notice_type(input.dtype().toScalarType());
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.is_valid() && met.insert(edge.function.get()).second) {
        open.push_back(edge.function.get());
      }
    }
  }
}

void ForwardLog::move_to(StepRecord& record, const Group& group, const Call& call) {
  Dict own;
  std::unique_lock lock(mutex_);
  for (const std::string& name : std::exchange(order_, {})) own.emplace_back(name, sums_[name]);
  record.attributes = {attributes_.begin(), attributes_.end()};
  record.generators = {generators_.begin(), generators_.end()};
  const Value mine = Tuple{epsilon_, std::move(own)};
  sums_.clear();
  lock.unlock();

  std::map<std::string, at::Tensor> totals;
  for (const Value& rank : gather_each(group, mine, call)) {
    record.epsilon = std::max(record.epsilon, rank[0].as<double>());
    for (const auto& [name, value] : rank[1].as<Dict>()) {
      const auto& sums = value.as<at::Tensor>();
      const auto [total, is_new] = totals.try_emplace(name, sums.clone());
      if (is_new) record.layers.emplace_back(name, total->second);
      if (!is_new) total->second.add_(sums);
    }
  }
}

}  // namespace allstep::detail
