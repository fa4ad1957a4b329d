#include "runtime/reducer/loans.h"

#include <utility>

#include "runtime/kernels/kernels.h"

namespace allstep::detail {

Loans::Loans(const Block& block) {
  for (const Layout::Bucket& bucket : block.layout().buckets()) {
    for (const int parameter : bucket.parameters) {
      const at::Tensor& view = block.view(parameter);
      if (view.nbytes() < Lending::kSmallest) continue;
      places_.emplace(parameter, Place{block.address(parameter), view});
      allocations_[view.nbytes()] = 0;
    }
  }
}

void Loans::begin(std::function<bool(int)> is_free) {
  is_free_ = std::move(is_free);
  for (auto& [bytes, count] : allocations_) count = 0;
}

std::shared_ptr<Alias> Loans::lend(std::size_t bytes) {
  const auto count = allocations_.find(bytes);
  if (count == allocations_.end()) return nullptr;
  const auto expected = expected_.find({bytes, count->second++});
  if (expected == expected_.end() || !is_free_(expected->second)) return nullptr;
  Place& place = places_.at(expected->second);
  if (place.may_be_lent && !place.alias) place.alias = Alias::of(place.address, bytes);
  place.may_be_lent = place.alias != nullptr;
  return place.alias.use_count() == 1 ? place.alias : nullptr;
}

void Loans::note(const void* data, std::size_t bytes) {
  const auto count = allocations_.find(bytes);
  if (count != allocations_.end()) turns_[data] = {bytes, count->second - 1};
}

bool Loans::is_in_place(int parameter, const at::Tensor& gradient) {
  const auto found = places_.find(parameter);
  if (found == places_.end() || !is_free_(parameter)) return false;
  Place& place = found->second;
  // Autograd, too, keeps a gradient without copying it if it has the only reference.
  if (gradient.use_count() != 1 || !same_memory_order(place.view, gradient)) return false;
  if (place.alias && gradient.const_data_ptr() == place.alias->data()) {
    place.gradient = gradient;
    return true;
  }
  const auto turn = turns_.find(gradient.const_data_ptr());
  if (place.last_turn) expected_.erase(*place.last_turn);
  if (turn == turns_.end()) return false;
  if (place.last_turn == turn->second) expected_[turn->second] = parameter;
  place.last_turn = turn->second;
  return false;
}

void Loans::reclaim(int parameter) {
  const auto found = places_.find(parameter);
  if (found == places_.end()) return;
  Place& place = found->second;
  place.gradient.reset();
  if (place.alias.use_count() <= 1) return;
  std::exchange(place.alias, nullptr)->detach();
  place.may_be_lent = false;
}

void Loans::end() {
  for (const auto& [parameter, place] : places_) reclaim(parameter);
  turns_.clear();
}

}  // namespace allstep::detail
