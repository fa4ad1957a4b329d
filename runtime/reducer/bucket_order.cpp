#include "runtime/reducer/bucket_order.h"

#include <algorithm>

#include "common/text.h"

namespace allstep::detail {

BucketOrder::BucketOrder(Comm& group, const Parameters& parameters, std::size_t bucket_bytes)
    : group_(group),
      parameters_(parameters),
      bucket_bytes_(bucket_bytes),
      kinds_(parameters.count()) {}

std::shared_ptr<const Layout> BucketOrder::plan(const std::vector<int>& order) const {
  std::vector<int> placed;
  std::vector<int> left_out;
  for (const int index : order) {
    (kinds_[index] == Kind::Sparse ? left_out : placed).push_back(index);
    const at::ScalarType type = parameters_.shapes()[index].type;
    if (type != at::kFloat && type != at::kDouble && type != at::kHalf && type != at::kBFloat16) {
      throw Error(concat("parameter ", parameters_.name(index), " is ", type,
                         ": only float64, float32, float16 and bfloat16 can be trained"));
    }
  }
  const int ranks = group_.host().size();
  const bool fast_link =
      !group_.connection.device.is_cpu() && group_.connection.local_size == ranks;
  return std::make_shared<Layout>(parameters_.shapes(), placed,
                                  Layout::Sizes{bucket_bytes_, fast_link}, ranks,
                                  std::move(left_out));
}

std::shared_ptr<const Layout> BucketOrder::without_buckets() const {
  return std::make_shared<Layout>(parameters_.shapes(), std::vector<int>(), Layout::Sizes(),
                                  group_.host().size(), order_);
}

void BucketOrder::take(std::vector<int> order) {
  layout_ = plan(order);
  order_ = std::move(order);
}

bool BucketOrder::lacks_trainable() const {
  for (int index = 0; index < parameters_.count(); ++index) {
    if (parameters_.tensor(index).requires_grad() && !layout_->covers(index)) return true;
  }
  return false;
}

void BucketOrder::expect_sparse(const std::vector<int>& indices, const Call& call) {
  std::vector<std::uint8_t> expected(parameters_.count());
  for (const int index : indices) expected[index] = 1;
  expected = group_.reduce(std::move(expected), ReduceOp::Max, call.as("sparse parameters"));
  for (int index = 0; index < parameters_.count(); ++index) {
    if (expected[index] != 0) kinds_[index] = Kind::Sparse;
  }
}

void BucketOrder::notice_gradient(int index, bool is_sparse) {
  if (kinds_[index] != (is_sparse ? Kind::Dense : Kind::Sparse)) return;
  kinds_[index] = is_sparse ? Kind::Sparse : Kind::Mixed;
  layout_ = plan(order_);
}

void BucketOrder::follow_parameters(const Call& call) {
  kinds_.resize(parameters_.count());
  std::vector<std::uint8_t> wanted(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    wanted[index] = parameters_.tensor(index).requires_grad();
  }
  wanted = group_.reduce(std::move(wanted), ReduceOp::Max, call.as("trainable parameters"));
  std::vector<int> order = order_;
  std::erase_if(order, [&](int index) {
    const at::Tensor& tensor = parameters_.tensor(index);
    return wanted[index] == 0 && (parameters_.name(index).empty() || !tensor.is_floating_point());
  });
  for (const int index : order) wanted[index] = 0;
  for (int index = parameters_.count() - 1; index >= 0; --index) {
    if (wanted[index] == 0) continue;
    order.push_back(index);
    adapted_ = false;
  }
  take(std::move(order));
}

void BucketOrder::include(const std::vector<int>& indices) {
  std::vector<int> order = order_;
  for (const int index : indices) {
    notice_gradient(index, /*is_sparse=*/false);
    if (!layout_->has(index) && std::ranges::count(order, index) == 0) order.push_back(index);
  }
  if (order != order_) take(std::move(order));
}

void BucketOrder::adapt(const std::vector<int>& arrivals, int root, bool sharded,
                        const Call& call) {
  if (adapted_ || group_.host().size() == 1) return;
  std::vector<std::int64_t> agreed(order_.size());
  if (group_.host().rank() == root) {
    std::vector<int> first;
    // Sharded weights lie in the order of the buckets, and a captured graph holds them there.
    const bool stays = sharded && group_.stream_sync().has_graphs();
    for (const int index : order_) {
      if (!stays && arrivals[index] > 0) first.push_back(index);
    }
    std::ranges::sort(first, {}, [&](int index) { return arrivals[index]; });
    std::ranges::copy(led_by(std::move(first)), agreed.begin());
  }
  agreed = group_.reduce(std::move(agreed), ReduceOp::Sum, call.as("bucket order"));
  adapted_ = true;
  std::vector<int> order(agreed.begin(), agreed.end());
  if (!plan(order)->groups_like(*layout_)) take(std::move(order));
}

std::vector<int> BucketOrder::led_by(std::vector<int> first) const {
  std::vector<bool> taken(parameters_.count());
  for (const int index : first) taken[index] = true;
  for (const int index : order_) {
    if (!taken[index]) first.push_back(index);
  }
  return first;
}

Value BucketOrder::save() const {
  List names;
  for (const int index : order_) names.emplace_back(parameters_.name(index));
  Dict sparse;
  for (int index = 0; index < parameters_.count(); ++index) {
    if (kinds_[index] == Kind::Dense || parameters_.name(index).empty()) continue;
    sparse.emplace_back(parameters_.name(index), kinds_[index] == Kind::Sparse);
  }
  return Dict{
      {"order", std::move(names)}, {"adapted", adapted_}, {"always_sparse", std::move(sparse)}};
}

void BucketOrder::load(const Value& saved) {
  const std::vector<Kind> before = kinds_;
  const Value* const sparse = saved.find("always_sparse");
  for (int index = 0; sparse != nullptr && index < parameters_.count(); ++index) {
    const Value* const always = sparse->find(parameters_.name(index));
    kinds_[index] = always == nullptr    ? Kind::Dense
                    : always->as<bool>() ? Kind::Sparse
                                         : Kind::Mixed;
  }
  auto indices = parameters_.by_name();
  std::vector<int> first;
  for (const Value& name : saved["order"].as<List>()) {
    if (const auto entry = indices.extract(name.as<std::string>())) first.push_back(entry.mapped());
  }
  adapted_ = saved["adapted"].as<bool>();
  std::vector<int> order = led_by(std::move(first));
  if (order != order_ || kinds_ != before) take(std::move(order));
}

}  // namespace allstep::detail
