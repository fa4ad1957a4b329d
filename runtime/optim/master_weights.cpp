#include "runtime/optim/master_weights.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>

#include <algorithm>

namespace allstep::detail {

MasterUpdate::MasterUpdate(FlatState& masters, const Exchange& exchange,
                           const std::vector<int>& updated)
    : masters_(masters) {
  struct Scratch {
    at::Tensor weights;
    at::Tensor gradients;
  };
  std::map<int, Scratch> buckets;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> narrow_gradients;
  std::vector<at::Tensor> wide_gradients;
  for (const int index : updated) {
    const at::ScalarType type = exchange.layout().shape(index).type;
    if (c10::elementSize(type) > 2) continue;
    const auto [entry, is_new] = buckets.try_emplace(exchange.layout().bucket_of(index));
    const at::Tensor& master = masters.bucket(entry->first);
    if (is_new) {
      // A parameter that is not updated must find its copy unchanged.
      const bool all = std::ranges::all_of(
          exchange.layout().buckets()[entry->first].parameters,
          [&](int other) { return std::ranges::binary_search(updated, other); });
      entry->second = {all ? at::empty_like(master, type) : master.to(type),
                       at::empty_like(master)};
    }
    const at::Tensor& own = masters.of(index);
    if (own.numel() == 0) continue;
    wide_.push_back(own);
    narrow_.push_back(exchange.weight(index));
    weights.push_back(masters.slice_in(entry->second.weights, index));
    narrow_gradients.push_back(exchange.gradient(index));
    wide_gradients.push_back(gradients_[index] = masters.slice_in(entry->second.gradients, index));
  }
  if (wide_.empty()) return;
  at::_foreach_copy_(weights, narrow_);
  std::vector<at::Tensor> whole;
  std::vector<at::Tensor> rounded;
  for (const auto& [index, scratch] : buckets) {
    whole.push_back(masters.bucket(index));
    rounded.push_back(at::empty_like(scratch.weights));
  }
  at::_foreach_copy_(rounded, whole);
  for (std::size_t place = 0; const auto& [index, scratch] : buckets) {
    at::where_out(whole[place], rounded[place].eq(scratch.weights), whole[place], scratch.weights);
    ++place;
  }
  at::_foreach_copy_(wide_gradients, narrow_gradients);
}

void MasterUpdate::widen(int parameter, Run& run) const {
  const auto gradient = gradients_.find(parameter);
  if (gradient == gradients_.end()) return;
  run.gradient = gradient->second;
  run.weight = masters_.of(parameter);
}

void MasterUpdate::finish() const {
  if (!wide_.empty()) at::_foreach_copy_(narrow_, wide_);
}

}  // namespace allstep::detail
