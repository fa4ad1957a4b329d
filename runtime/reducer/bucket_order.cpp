#include "runtime/reducer/bucket_order.h"

#include <unordered_map>

namespace allstep::detail {

BucketOrder::BucketOrder(GroupState& group, Gradients& gradients, const Call& call)
    : group_(group), gradients_(gradients) {
  add_trainable(call);
  apply(call);
}

void BucketOrder::add_trainable(const Call& call) {
  std::vector<std::uint8_t> wanted(gradients_.count());
  for (int index = 0; index < gradients_.count(); ++index) {
    wanted[index] = gradients_.parameter(index).requires_grad();
  }
  wanted = group_.reduce(std::move(wanted), ReduceOp::Max, call.as("trainable parameters"));
  for (const int index : order_) wanted[index] = 0;
  for (int index = gradients_.count() - 1; index >= 0; --index) {
    if (wanted[index] == 0) continue;
    order_.push_back(index);
    adapted_ = false;
  }
  next_layout_ = gradients_.plan(order_);
}

void BucketOrder::adapt(const Reducer& reducer, int root, const Call& call) {
  const bool order_matters =
      group_.host().size() > 1 && gradients_.form() != Gradients::Form::Addend;
  if (adapted_ || !order_matters) return;
  std::vector<std::int64_t> agreed(order_.size());
  if (group_.host().rank() == root)
    std::ranges::copy(led_by(reducer.arrival_order()), agreed.begin());
  agreed = group_.reduce(std::move(agreed), ReduceOp::Sum, call.as("bucket order"));
  adapted_ = true;
  std::vector<int> order(agreed.begin(), agreed.end());
  if (auto layout = gradients_.plan(order); !layout->groups_like(gradients_.layout())) {
    order_ = std::move(order);
    next_layout_ = std::move(layout);
  }
}

void BucketOrder::apply(const Call& call) {
  if (next_layout_) gradients_.lay_out(std::exchange(next_layout_, nullptr), call);
}

std::vector<int> BucketOrder::led_by(std::vector<int> first) const {
  std::vector<bool> taken(gradients_.count());
  for (const int index : first) taken[index] = true;
  for (const int index : order_) {
    if (!taken[index]) first.push_back(index);
  }
  return first;
}

Value BucketOrder::save() const {
  List names;
  for (const int index : order_) names.emplace_back(gradients_.name(index));
  return Dict{{"order", std::move(names)}, {"adapted", adapted_}};
}

void BucketOrder::load(const Value& saved) {
  std::unordered_map<std::string, int> indices;
  for (int index = 0; index < gradients_.count(); ++index) indices[gradients_.name(index)] = index;
  std::vector<int> first;
  for (const Value& name : saved["order"].as<List>()) {
    if (const auto entry = indices.extract(name.as<std::string>())) first.push_back(entry.mapped());
  }
  adapted_ = saved["adapted"].as<bool>();
  if (std::vector<int> order = led_by(std::move(first)); order != order_) {
    order_ = std::move(order);
    next_layout_ = gradients_.plan(order_);
  }
}

}  // namespace allstep::detail
