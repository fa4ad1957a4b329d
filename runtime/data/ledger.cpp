#include "runtime/data/ledger.h"

#include <algorithm>
#include <cstdlib>

#include "common/text.h"

namespace allstep::detail {

void Ledger::add(const std::shared_ptr<Pass>& pass) {
  if (!entries_.empty() && !entries_.back().pass->ended) {
    // What was read ahead in a pass that broke off is lost, so the counts start again.
    const Entry& last = entries_.back();
    const std::int64_t used = std::max<std::int64_t>(last.reached - lead_.value_or(0), 1);
    epochs_done_ = last.epochs_before + (used > 1 ? 1 : 0);
    batches_done_ += last.before + used;
    cut_at_ = used > 1 ? last.pass->first + used : 0;
    entries_.clear();
    tallies_.clear();
  }
  Entry entry{.pass = pass, .length = pass->length, .epochs_before = epochs_done_};
  if (!entries_.empty()) {
    const Entry& last = entries_.back();
    entry.before = last.before + last.length;
    entry.epochs_before = last.epochs_before + (last.pass->first + last.length) / batching_.steps;
  }
  begin_epoch(entry.before);
  entries_.push_back(std::move(entry));
}

void Ledger::add_listed(const std::vector<std::shared_ptr<Pass>>& passes) {
  bool began = false;
  for (const auto& pass : passes) {
    Entry* last = entries_.empty() ? nullptr : &entries_.back();
    if (last == nullptr ||
        (last->pass->kind != Pass::Kind::Listed && pass->epoch > last->pass->epoch)) {
      add(pass);
      began = true;
      continue;
    }
    const std::int64_t length =
        (pass->epoch - last->pass->epoch + 1) * batching_.steps - last->pass->first;
    if (length <= last->length) continue;
    if (!began) begin_epoch(last->before + length - batching_.steps);
    began = true;
    last->length = length;
  }
}

void Ledger::begin_epoch(std::int64_t before) {
  epoch_began_ = before;
  for (auto& [replica, tally] : tallies_) {
    tally.steps_before = tally.steps;
    tally.micro_batches_before = tally.micro_batches;
  }
}

void Ledger::record(const StepRecord& step) {
  Tally& tally = tallies_[step.replica];
  ++tally.steps;
  tally.micro_batches += std::max<std::int64_t>(step.micro_batches, 1);
  tally.weight += step.weight;

  Entry& entry = entries_.back();
  if (entry.pass->taken == entry.reached) return;
  if (entry.pass->running() && entry.pass->on_this_thread()) {
    pace_ = entry.pass->taken - entry.reached;
    if (!lead_) measure_lead(entry, step);
  }
  ++entry.steps_with_batches;
  entry.reached = entry.pass->taken;
}

// A reader that is ahead draws more for the first step of a pass than for the second.
void Ledger::measure_lead(Entry& entry, const StepRecord& step) {
  if (entry.steps_with_batches == 0) {
    entry.first_micro_batches = step.micro_batches;
    if (pace_ == 1) lead_ = 0;
  } else if (entry.steps_with_batches == 1) {
    const bool one_per_call =
        entry.reached == entry.first_micro_batches && pace_ == step.micro_batches;
    lead_ = one_per_call ? 0 : std::max<std::int64_t>(entry.reached - pace_, 0);
  }
}

Place Ledger::place(std::optional<std::int64_t> claimed) const {
  const Entry& last = entries_.back();
  const Pass& pass = *last.pass;
  const bool measured = lead_ && pass.kind != Pass::Kind::Listed && pass.on_this_thread() &&
                        (*lead_ == 0 || !pass.ended);
  const std::int64_t batches = pass.abandoned() && last.reached == 1 ? last.drawn()
                               : measured ? std::max<std::int64_t>(last.drawn() - *lead_, 0)
                                          : infer(claimed);
  Place place = place_after(batches);
  // A loop that cuts all epochs short at the same batch is done with this one.
  if (pass.abandoned() && cut_at_ > 0 && pass.first + batches - last.before == cut_at_) {
    place.position = (pass.epoch + 1) * batching_.steps;
    place.first_epoch = last.epochs_before + 1;
  }
  return place;
}

bool Ledger::possible(std::int64_t batches) const {
  const Entry& last = entries_.back();
  const bool bounded = lead_ && last.pass->kind != Pass::Kind::Listed;
  return batches <= last.drawn() && batches >= (bounded ? last.drawn() - *lead_ : 0);
}

// Either a step is a batch that may be split, or each of its micro-batches is a batch.
std::int64_t Ledger::count_by_steps(const Tally& tally, std::int64_t said) const {
  const Entry& last = entries_.back();
  const auto weighs = [&](std::int64_t batches) {
    return possible(batches) && tally.weight == static_cast<double>(samples_in(batches));
  };
  if (weighs(tally.steps)) return tally.steps;
  const bool seen_directly =
      last.pass->kind == Pass::Kind::Delivered && !last.pass->ended && last.pass->on_this_thread();
  if (seen_directly && (weighs(last.drawn()) || tally.micro_batches == last.drawn())) {
    return last.drawn();
  }
  const bool filled_earlier_epochs = std::abs(epoch_began_ - tally.micro_batches_before) <
                                     std::abs(epoch_began_ - tally.steps_before);
  const bool by_micro_batch = weighs(tally.micro_batches) || said == tally.micro_batches ||
                              !possible(tally.steps) || filled_earlier_epochs;
  return by_micro_batch && possible(tally.micro_batches) ? tally.micro_batches : tally.steps;
}

std::int64_t Ledger::infer(std::optional<std::int64_t> claimed) const {
  const Entry& last = entries_.back();
  const Tally& tally = std::ranges::max_element(tallies_, {}, [](const auto& entry) {
                         return entry.second.steps;
                       })->second;
  const std::int64_t said = claimed ? *claimed - batches_done_ : -1;
  const std::int64_t counted = count_by_steps(tally, said);

  // The user's number decides if it can only be meant as a count of batches.
  const Place by_count = place_after(counted);
  const bool counts_epochs = by_count.position % batching_.steps == 0 &&
                             std::abs(claimed.value_or(0) - by_count.first_epoch) <= 1;
  const bool counts_steps =
      counted != tally.steps || said == tally.steps || (said == tally.steps - 1 && said > 1);
  const bool count_is_proven = epoch_began_ > 0 && epoch_began_ == tally.steps_before;
  if (possible(said) && said > epoch_began_ && !counts_epochs && !counts_steps &&
      !count_is_proven) {
    return said;
  }
  if (possible(counted)) return counted;
  if (last.pass->kind != Pass::Kind::Listed) {
    return counted > last.drawn() ? last.drawn() : last.drawn() - lead_.value_or(0);
  }
  if (said == counted) return said;  // One listing serves for several epochs.
  throw Error(concat("the sampler cannot tell its position: epoch() has listed ",
                     batches_done_ + last.drawn(), " batches, but ", tally.steps,
                     " steps were taken. Give save() the number of batches that are done"));
}

std::int64_t Ledger::samples_in(std::int64_t batches) const {
  const std::int64_t steps = batching_.steps;
  std::int64_t samples = 0;
  for (const Entry& entry : entries_) {
    const std::int64_t end =
        entry.pass->first + std::clamp<std::int64_t>(batches - entry.before, 0, entry.length);
    samples += end / steps * batching_.samples_in(steps) + batching_.samples_in(end % steps) -
               batching_.samples_in(entry.pass->first);
  }
  return samples;
}

Place Ledger::place_after(std::int64_t batches) const {
  const auto entry = std::find_if(entries_.begin(), entries_.end() - 1, [&](const Entry& one) {
    return batches <= one.before + one.length;
  });
  const std::int64_t steps = batching_.steps;
  const std::int64_t offset = entry->pass->first + batches - entry->before;
  Place place{.position = entry->pass->epoch * steps + offset,
              .first_epoch = entry->epochs_before + offset / steps,
              .batches = batches_done_ + batches};
  place.next_epoch =
      entry + 1 == entries_.end() ? (place.position + steps - 1) / steps : entry[1].pass->epoch;
  return place;
}

}  // namespace allstep::detail
