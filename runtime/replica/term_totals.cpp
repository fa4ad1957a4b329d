#include "runtime/replica/term_totals.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <ranges>

#include "common/text.h"
#include "runtime/replica/micro_batch.h"

namespace allstep::detail {
namespace {

constexpr const char* kDeclareTotals =
    "Give this rank's total for each mean to begin_step(), or do not "
    "accumulate.";

void add_count(Count& sum, const Count& count) {
  sum.on_host += count.on_host;
  if (!count.on_device.defined()) return;
  const at::Tensor more = count.on_device.detach().reshape({}).to(at::kDouble);
  sum.on_device = sum.on_device.defined() ? sum.on_device + more : more;
}

/// Filling takes no copy from the host, which would wait for the device.
at::Tensor vector_on(at::Device device, const std::vector<Count>& counts) {
  std::vector<at::Tensor> numbers;
  for (const auto& [on_host, on_device] : counts) {
    if (on_device.defined()) {
      numbers.push_back(on_host == 0 ? on_device : on_device + on_host);
    } else {
      numbers.push_back(at::full({}, on_host, at::device(device).dtype(at::kDouble)));
    }
  }
  return at::stack(numbers);
}

}  // namespace

TermTotals::TermTotals(const Group& group, LossHistory& history, std::vector<TermTotal> totals,
                       const TermLists& tallied, std::optional<Accumulation> accumulation,
                       const Call& call)
    : group_(group),
      history_(history),
      totals_(std::move(totals)),
      accumulation_(std::move(accumulation)) {
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    if (!is_mean(slot) || totals_[slot].ranks == 0) continue;
    if (!leader_ || (totals_[*leader_].on_device && !totals_[slot].on_device)) leader_ = slot;
  }
  // A mean that is empty in all first micro-batches may still count something later.
  for (std::size_t slot = 0; accumulation_ && !leader_ && slot < totals_.size(); ++slot) {
    if (is_mean(slot) && totals_[slot].is_listed) leader_ = slot;
  }
  if (accumulation_) own_counts_.resize(totals_.size());
  const bool is_declared = accumulation_ && !accumulation_->declared.empty();
  if (!is_declared && std::ranges::any_of(totals_, &TermTotal::on_device)) {
    std::vector<Count> counts(totals_.size());
    for (std::size_t slot = 0; slot < counts.size() && group_.rank() == 0; ++slot) {
      counts[slot].on_host = totals_[slot].count;
    }
    for (const LossTerm& term : tallied | std::views::join) {
      const std::size_t slot = totals_[history_.terms().find(term.key).value_or(0)].slot;
      if (!term.is_empty) add_count(counts[slot], {0, term.count.on_device});
    }
    on_device_ = sum_on_device(counts, call);
  }
  assume_totals();
}

at::Tensor TermTotals::sum_on_device(const std::vector<Count>& counts, const Call& call) const {
  at::Tensor sums = vector_on(group_.device(), counts);
  if (group_.size() > 1) group_.all_reduce(sums, ReduceOp::Sum, call);
  return sums;
}

// Where a total is 0 so is every count, and any divisor will do.
void TermTotals::assume_totals() {
  const double rounds = accumulation_ ? accumulation_->rounds : 1;
  std::size_t declared = 0;
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    double total = totals_[slot].count * rounds;
    if (accumulation_ && is_mean(slot) && totals_[slot].is_listed &&
        declared < accumulation_->declared.size()) {
      total = accumulation_->declared[declared++];
    }
    divisors_.push_back(total > 0 ? total : 1);
  }
  if (!on_device_.defined()) return;
  divisors_on_device_ =
      (rounds == 1 ? on_device_ : on_device_ * rounds).masked_fill(on_device_ == 0, 1);
}

std::optional<Refusal> TermTotals::refusal() const {
  if (!accumulation_) return std::nullopt;
  std::size_t means = 0;
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    const TermTotal& total = totals_[slot];
    if (!total.is_listed) continue;
    means += is_mean(slot) ? 1 : 0;
    if (total.role == Role::Once && history_.terms().key(slot).origin == Origin::Gathered) {
      return Refusal{"a term on gathered values sees one micro-batch at a time",
                     "Do not accumulate, or give each micro-batch's loss a weight."};
    }
    const bool needs_totals =
        total.role == Role::Sum || (total.role == Role::Once && !total.is_on_all);
    if (needs_totals && leader_ && !accumulation_->knows_totals()) {
      return Refusal{"under accumulation, a mean beside a sum needs its total in advance",
                     kDeclareTotals};
    }
  }
  const std::size_t declared = accumulation_->declared.size();
  if (declared == 0 || declared == means || means == 0) return std::nullopt;
  return Refusal{
      concat("it has ", means, " means, but begin_step() was given ", declared, " weights"),
      "Give it one for each, in their order, or only the number of micro-batches."};
}

bool TermTotals::has_sum() const {
  return std::ranges::any_of(
      totals_, [](const TermTotal& total) { return total.is_listed && total.role == Role::Sum; });
}

Share TermTotals::share_of_mean(const LossTerm& term, std::size_t slot) const {
  const bool total_is_on_device = divisors_on_device_.defined() && totals_[slot].on_device;
  const at::Tensor count =
      term.count.on_device.defined() ? term.count.on_device.detach().reshape({}) : at::Tensor();
  if (total_is_on_device) {
    const at::Tensor divisor = divisors_on_device_[static_cast<std::int64_t>(slot)];
    return count.defined() ? Share{1, count / divisor}
                           : Share{1, divisor.reciprocal() * term.count.on_host};
  }
  if (count.defined()) return {1, count.to(at::kDouble) / divisors_[slot]};
  return {term.count.on_host / divisors_[slot]};
}

std::variant<std::vector<Share>, Refusal> TermTotals::shares_of(const Reading& reading,
                                                                bool is_first) {
  if (!reading.obstacles.empty()) return refusal_for(reading.obstacles[0]);
  const TermTable& table = history_.terms();
  std::vector<Share> shares(reading.terms.size());
  c10::SmallVector<std::size_t, 8> slots;
  std::optional<Share> of_leader;
  for (const LossTerm& term : reading.terms) {
    const std::optional<std::size_t> known = table.find(term.key);
    if (!known || *known >= totals_.size()) {
      return Refusal{"a later micro-batch has a term that no rank had in its first",
                     "Have every micro-batch compute the same terms, if only over no elements."};
    }
    const std::size_t slot = slots.emplace_back(totals_[*known].slot);
    TermTotal& total = totals_[slot];
    if (!is_first) {
      const double coefficient = TermTable::coefficient_in(reading.terms, term, total.role);
      if (auto refusal = table.admit(term, coefficient, total)) return *std::move(refusal);
    }
    if (accumulation_) {
      add_count(own_counts_[slot],
                term.is_empty ? Count{table.count_of_empty(term, slot)} : term.count);
    }
    Share& share = shares[slots.size() - 1];
    if (term.is_empty) {
      share.keeps_gradients = total.ranks == 0;
    } else if (total.role == Role::Mean) {
      share = share_of_mean(term, slot);
    } else if (total.role == Role::Sum) {
      share = {1};
      forbids_factor_ = true;
    }
    if (slot == leader_) of_leader = share;
  }

  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    const TermTotal& total = totals_[slot];
    const bool is_here = std::ranges::count(slots, slot) > 0;
    if (total.role != Role::Once || (!is_here && !total.is_listed)) continue;
    const bool follows = leader_ && total.is_on_all;
    if (is_here ? !total.is_listed : follows && of_leader && !of_leader->is_zero()) {
      return Refusal{"a penalty is in some of the step's micro-batches only", "Add it to each."};
    }
    forbids_factor_ = forbids_factor_ || !follows;
    const bool is_tallied = is_first || (accumulation_ && accumulation_->is_counted);
    const Share share =
        follows ? of_leader.value_or(Share()) : Share{is_tallied ? 1.0 / total.ranks : 0};
    for (std::size_t term = 0; term < slots.size(); ++term) {
      if (slots[term] == slot) shares[term] = share;
    }
  }
  return shares;
}

void TermTotals::add_fields(FusedAllReduce& all) {
  if (!accumulation_) return;
  std::vector<double> on_host;
  on_host.reserve(own_counts_.size());
  for (const Count& count : own_counts_) on_host.push_back(count.on_host);
  counts_field_ = all.add_doubles(on_host, group_.rank(), group_.size());
  on_device_field_ = all.add_flag(std::ranges::any_of(
      own_counts_, [](const Count& count) { return count.on_device.defined(); }));
  forbids_field_ = all.add_flag(forbids_factor_);
}

at::Tensor TermTotals::close(const FusedAllReduce& all, const Call& call) {
  if (!accumulation_) return {};
  const bool on_device = all.any(on_device_field_);
  const std::vector<double> counted = all.sums(counts_field_);
  on_device_ = on_device ? sum_on_device(own_counts_, call) : at::Tensor();
  std::vector<std::int64_t> means;
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    TermTotal& total = totals_[slot];
    total.count = total.size = counted[slot];
    total.is_listed = total.is_listed || total.count > 0;
    if (is_mean(slot) && (total.is_listed || on_device))
      means.push_back(static_cast<std::int64_t>(slot));
  }
  const bool must_be_equal = all.any(forbids_field_);
  if (means.empty()) return {};
  if (must_be_equal && !accumulation_->knows_totals() && leader_) {
    throw LossRefused(
        concat("the step at ", call.place(),
               " learns the count of its mean only at its end, and then divides all of "
               "`.grad` by it, which here also holds a sum or an earlier gradient. ",
               "Call zero_grad() before the step. Or: ", kDeclareTotals));
  }
  if (!on_device && !divisors_on_device_.defined()) {
    Proportions proportions{.must_be_equal = must_be_equal};
    for (const std::int64_t slot : means) {
      proportions.assumed.push_back(divisors_[slot]);
      proportions.counted.push_back(counted[slot]);
    }
    const std::optional<double> divisor = proportions.divisor();
    if (!divisor) throw LossRefused(proportions.explain(call.place()));
    return *divisor == 1 ? at::Tensor()
                         : at::full({}, *divisor, at::device(group_.device()).dtype(at::kDouble));
  }

  // The device would tell too late for the step to be repeated.
  if (means.size() > 1 && accumulation_->can_be_counted) {
    throw LossRefused("several counts lie on the device");
  }
  std::vector<Count> both;
  for (const std::int64_t slot : means) {
    const bool is_there = divisors_on_device_.defined() && totals_[slot].on_device;
    both.push_back(is_there ? Count{0, divisors_on_device_[slot]} : Count{divisors_[slot]});
  }
  for (const std::int64_t slot : means) {
    both.push_back(on_device ? Count{0, on_device_[slot]} : Count{counted[slot]});
  }
  const at::Tensor rows = vector_on(group_.device(), both).view({2, -1});
  if (means.size() > 1 || must_be_equal) history_.check_later(rows, must_be_equal, call);
  const at::Tensor divisor = (rows[1] / rows[0]).amax();
  return divisor.masked_fill(divisor == 0, 1);
}

std::vector<std::size_t> TermTotals::reported_slots() const {
  std::vector<std::size_t> slots;
  for (std::size_t slot = 0; slot < totals_.size(); ++slot) {
    if (totals_[slot].is_listed && totals_[slot].role != Role::Once) slots.push_back(slot);
  }
  return slots;
}

void TermTotals::report(LastStep& result) const {
  const std::vector<std::size_t> slots = reported_slots();
  std::vector<at::Tensor> parts;
  for (const std::size_t slot : slots) {
    result.weights.push_back(on_device_.defined() ? totals_[slot].size : totals_[slot].count);
    if (on_device_.defined()) parts.push_back(on_device_[static_cast<std::int64_t>(slot)]);
  }
  if (!parts.empty())
    result.weights_on_device = slots.size() == totals_.size() ? on_device_ : at::stack(parts);
}

}  // namespace allstep::detail
