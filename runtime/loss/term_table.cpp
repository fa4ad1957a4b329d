#include "runtime/loss/term_table.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace allstep::detail {
namespace {

enum TallyHeader : std::uint8_t { RanksWithTerms, RanksWithNews, HeaderFields };

/// What a tally holds for each slot. A number is followed by its square, to tell if it varies.
enum TallyField : std::uint8_t {
  Listed,
  Alone,  ///< The only term of its loss that depends on samples.
  Present,
  HostCount,
  Size,
  OnDevice,
  Coefficient,
  CoefficientSquared,
  OtherCoefficient,
  OtherCoefficientSquared,
  SizeAsFactor,
  Evidence,
  EvidenceSquared,
  DoubtedDivisor,
  DoubtedStatistic,
  DoubtedLayout,
  DoubtedLoop,
  NothingOverOne,
  ByOwnCount,
  ByOtherCount,
  SlotFields
};

constexpr double kTolerance = 1e-6;

constexpr const char* kGiveWeight =
    "If it is a mean, say what over: backward(loss, weight), or a (loss, weight) pair for each "
    "term.";
constexpr const char* kNameTerms =
    "Give backward() the terms by name, as in {\"class\": a, \"box\": b}. If they come from a loop "
    "over the samples, give their mean and its weight: backward(loss, samples).";

std::size_t place_of(std::size_t slot) { return HeaderFields + slot * SlotFields; }

void add_with_square(double* sums, TallyField field, double number) {
  sums[field] += number;
  sums[field + 1] += number * number;
}

/// The variance over the ranks, relative to the square of the mean.
double spread(const double* sums, TallyField field) {
  const double excess = sums[Present] * sums[field + 1] - sums[field] * sums[field];
  return excess == 0 ? 0 : excess / (sums[field] * sums[field]);
}

// A coefficient that is NaN passes, so that the step reports gradients that are not finite.
bool varies(const double* sums, TallyField field) {
  return spread(sums, field) > kTolerance * kTolerance;
}

bool differ(double one, double other) {
  return std::abs(one - other) > kTolerance * std::abs(other);
}

Role other_role(Role role) { return role == Role::Mean ? Role::Sum : Role::Mean; }

Refusal refusal_for(Doubt doubt) {
  switch (doubt) {
    case Doubt::Divisor:
      return {"a sum is divided by a number that may be a count or a constant",
              concat("For a constant, multiply by its inverse. ", kGiveWeight)};
    case Doubt::Statistic:
      return {
          "a term holds a reduction over dimension 0, which depends on the split if that "
          "dimension has the samples",
          concat("If it has them, gather_with_grad() its input. ", kGiveWeight)};
    case Doubt::Layout:
      return {"a mean over dimension 0 is reduced further, over a size that differs between ranks",
              kGiveWeight};
    default:
      return {
          "it averages terms that are alike and have different counts, so they may be terms of "
          "the batch or one for each sample",
          kNameTerms};
  }
}

Refusal varying_coefficient() {
  return {"a term has a factor that differs between ranks or micro-batches, and is not its count",
          concat("Make the factor the same everywhere, as shared_generator does for a random one. ",
                 kGiveWeight)};
}

Refusal unknown_floor() {
  return {"an empty sum is divided by 1, which may count one sample or stand in for 0",
          "Leave the term out where it is empty, or give it the weight that it has there."};
}

}  // namespace

Refusal refusal_for(const Obstacle& obstacle) {
  if (!obstacle.is_not_linear) return {obstacle.what, kGiveWeight};
  return {concat(obstacle.what, ", so it depends on the split of the batch"),
          "gather_with_grad() the values of the samples, and compute the whole loss on every rank.",
          true};
}

std::optional<std::size_t> TermTable::find(const TermKey& key) const {
  const auto found = std::ranges::find(slots_, key, &Slot::key);
  return found == slots_.end() ? std::nullopt : std::optional<std::size_t>(found - slots_.begin());
}

double TermTable::coefficient_in(std::span<const LossTerm> terms, const LossTerm& term, Role role) {
  if (role != Role::Once) return role == term.key.role ? term.coefficient : term.other_coefficient;
  double sum = 0;
  for (const LossTerm& other : terms) {
    if (other.key == term.key) sum += std::abs(other.coefficient);
  }
  return sum;
}

std::vector<double> TermTable::tally(const TermLists& lists) const {
  Sums sums = tally_one(lists.at(0));
  for (const std::span<const LossTerm> terms : std::span(lists).subspan(1)) {
    std::ranges::transform(sums, tally_one(terms), sums.begin(), std::plus());
  }
  return sums;
}

TermTable::Sums TermTable::tally_one(std::span<const LossTerm> terms) const {
  Sums tally(place_of(slots_.size()));
  // A rank that gives each of its losses a weight of 0 is like one that skips.
  tally[RanksWithTerms] = std::ranges::any_of(
      terms, [](const LossTerm& term) { return !(term.key.has_weight() && term.is_empty); });
  for (const LossTerm& term : terms) {
    const std::optional<std::size_t> slot = find(term.key);
    if (!slot) {
      tally[RanksWithNews] = 1;
      continue;
    }
    double* sums = &tally[place_of(*slot)];
    if (term.has_size_as_factor && !term.is_empty) sums[SizeAsFactor] = 1;
    if (std::exchange(sums[Listed], 1) != 0) continue;  // Penalties share a slot.
    sums[Alone] = std::ranges::none_of(terms, [&](const LossTerm& other) {
      return &other != &term && other.key.label == term.key.label && other.key.role != Role::Once;
    });
    sums[NothingOverOne] = term.is_nothing_over_one;
    if (term.is_empty) continue;
    sums[Present] = 1;
    sums[HostCount] = term.count.on_host;
    sums[Size] = term.size;
    sums[OnDevice] = term.count.on_device.defined();
    add_with_square(sums, Coefficient, coefficient_in(terms, term, term.key.role));
    add_with_square(sums, OtherCoefficient, term.other_coefficient);
    add_with_square(sums, Evidence, term.evidence);
    if (term.doubt != Doubt::None) sums[DoubtedDivisor + static_cast<int>(term.doubt) - 1] = 1;
    if (term.divides_by_own_count) sums[*term.divides_by_own_count ? ByOwnCount : ByOtherCount] = 1;
  }
  return tally;
}

bool TermTable::has_news(std::span<const double> sums) { return sums[RanksWithNews] > 0; }

std::optional<Refusal> TermTable::learn(const std::vector<std::vector<TermKey>>& keys) {
  // The longest loss comes first, so that the slots have the order of its terms.
  std::vector<const std::vector<TermKey>*> losses;
  losses.reserve(keys.size());
  for (const std::vector<TermKey>& each : keys) losses.push_back(&each);
  std::ranges::stable_sort(losses, std::greater(), &std::vector<TermKey>::size);
  const auto add_keys = [&] {
    for (const std::vector<TermKey>* loss : losses) {
      for (const TermKey& key : *loss) {
        if (slots_.size() <= kMostSlots && !find(key)) slots_.push_back({key});
      }
    }
    return slots_.size() <= kMostSlots;
  };
  if (!add_keys()) *this = {};
  if (!add_keys()) {
    *this = {};
    return Refusal{concat("it has more than ", kMostSlots, " terms"), kGiveWeight};
  }
  for (const std::vector<TermKey>* loss : losses) {
    std::set<std::size_t> firsts;
    for (const TermKey& key : *loss) {
      if (const auto slot = find(key); slot && key.ordinal == 0) firsts.insert(*slot);
    }
    for (const std::size_t one : firsts) {
      for (const std::size_t other : firsts) together_.emplace(one, other);
    }
  }
  return std::nullopt;
}

std::optional<Refusal> TermTable::match(Sums& sums, std::vector<TermTotal>& totals) {
  const auto of = [&](std::size_t slot) { return &sums[place_of(slot)]; };
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    const TermKey& key = slots_[slot].key;
    if (of(slot)[Listed] == 0 || key.role == Role::Once) continue;
    if (key.ordinal > 0) {
      TermKey first = key;
      first.ordinal = 0;
      if (of(find(first).value_or(slot))[Listed] == of(slot)[Listed]) continue;
      return Refusal{"the ranks have different numbers of terms that are alike", kNameTerms};
    }
    for (std::size_t earlier = 0; earlier < slot && of(slot)[Listed] > 0; ++earlier) {
      const TermKey& other = slots_[earlier].key;
      if (of(earlier)[Listed] == 0 || other.ordinal > 0 || other.role == Role::Once ||
          other.label != key.label) {
        continue;
      }
      if (other.has_weight() != key.has_weight() && of(earlier)[Present] * of(slot)[Present] > 0) {
        return Refusal{"some ranks give a weight and others do not", "Give it on all, or on none."};
      }
      if (other.reduction != key.reduction) continue;
      if (of(slot)[Listed] + of(earlier)[Listed] > sums[RanksWithTerms]) {
        together_.emplace(earlier, slot);
      }
      if (together_.contains({earlier, slot})) continue;
      if (other.role != key.role || of(slot)[Alone] != of(slot)[Listed] ||
          of(earlier)[Alone] != of(earlier)[Listed]) {
        return Refusal{"two ranks have a term each that may be one term or two", kNameTerms};
      }
      // Each rank has one term, and has merely come to it through other layers.
      for (int field = 0; field < SlotFields; ++field) {
        of(earlier)[field] += std::exchange(of(slot)[field], 0);
      }
      totals[slot].slot = earlier;
    }
  }
  return std::nullopt;
}

std::optional<Refusal> TermTable::decide(Slot& slot, const double* sums, bool more_to_come,
                                         TermTotal& total) {
  if (!slot.divides_by_own_count && sums[ByOwnCount] + sums[ByOtherCount] > 0) {
    slot.divides_by_own_count = sums[ByOtherCount] == 0;
  }
  if (sums[NothingOverOne] > 0 && (sums[Present] > 0 || more_to_come)) {
    if (!slot.divides_by_own_count) return unknown_floor();
    if (!*slot.divides_by_own_count) total.count += sums[NothingOverOne];
  }
  // With one share, any role gives the same gradient.
  if (sums[Present] == 0 || (sums[Present] == 1 && !more_to_come)) return std::nullopt;

  const bool fits = !varies(sums, Coefficient);
  const bool other_fits = std::isfinite(sums[OtherCoefficient]) && !varies(sums, OtherCoefficient);
  if (!fits && !other_fits) return varying_coefficient();
  if (!fits) {
    slot.role = other_role(slot.key.role);
  } else if (!slot.role && sums[SizeAsFactor] == sums[Present]) {
    return Refusal{
        "a term has a factor that equals a size of every rank's share, or is one over a tensor "
        "with a whole number, so it may be a count or a constant",
        concat("Use the reduction that you mean, and no size as a factor. Write a constant as a "
               "plain number, such as 1 / int(tokens). ",
               kGiveWeight)};
  } else if (!slot.role || !other_fits) {
    slot.role = slot.key.role;
  }
  total.role = *slot.role;
  total.coefficient =
      sums[total.role == slot.key.role ? Coefficient : OtherCoefficient] / sums[Present];

  const bool has_doubt = sums[DoubtedDivisor] + sums[DoubtedStatistic] > 0;
  slot.is_beyond_doubt = slot.is_beyond_doubt || !has_doubt || varies(sums, Evidence);
  if (!slot.is_beyond_doubt) {
    return refusal_for(sums[DoubtedDivisor] > 0 ? Doubt::Divisor : Doubt::Statistic);
  }
  if (!varies(sums, Evidence)) {
    total.common_evidence = sums[Evidence] / sums[Present];
  } else if (sums[DoubtedLayout] + sums[DoubtedLoop] > 0) {
    return refusal_for(sums[DoubtedLayout] > 0 ? Doubt::Layout : Doubt::Loop);
  }
  return std::nullopt;
}

std::variant<std::vector<TermTotal>, Refusal> TermTable::settle(std::span<const double> tallied,
                                                                bool more_to_come) {
  Sums all(tallied.begin(), tallied.end());
  std::vector<TermTotal> totals(slots_.size());
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) totals[slot].slot = slot;
  if (std::optional<Refusal> refusal = match(all, totals)) return *std::move(refusal);
  for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
    const double* sums = &all[place_of(slot)];
    const TermKey& key = slots_[slot].key;
    TermTotal& total = totals[slot];
    total.role = slots_[slot].role.value_or(key.role);
    total.ranks = static_cast<int>(sums[Present]);
    total.count = sums[HostCount];
    total.size = sums[Size];
    total.on_device = sums[OnDevice] > 0;
    total.is_listed = sums[Listed] > 0;
    total.is_on_all = sums[Listed] == all[RanksWithTerms];
    if (key.role == Role::Once && key.origin != Origin::Parameters && total.is_listed &&
        !total.is_on_all) {
      return Refusal{"a term looks like one that all ranks share, but only some have it",
                     kGiveWeight};
    }
    if (std::optional<Refusal> refusal = decide(slots_[slot], sums, more_to_come, total)) {
      return *std::move(refusal);
    }
  }
  return totals;
}

std::optional<Refusal> TermTable::admit(const LossTerm& term, double coefficient,
                                        TermTotal& total) const {
  const Slot& slot = slots_[total.slot];
  if (term.is_nothing_over_one && !slot.divides_by_own_count) return unknown_floor();
  if (term.is_empty) return std::nullopt;
  if (total.ranks == 0) {
    total.ranks = 1;
    total.coefficient = coefficient;
    total.common_evidence = term.evidence;
  }
  if (std::isnan(coefficient) || differ(coefficient, total.coefficient))
    return varying_coefficient();
  const bool needs_common = term.doubt == Doubt::Layout || term.doubt == Doubt::Loop;
  const bool is_settled =
      needs_common ? total.common_evidence && !differ(term.evidence, *total.common_evidence)
                   : term.doubt == Doubt::None || slot.is_beyond_doubt;
  return is_settled ? std::nullopt : std::optional(refusal_for(term.doubt));
}

double TermTable::count_of_empty(const LossTerm& term, std::size_t slot) const {
  return term.is_nothing_over_one && slots_[slot].divides_by_own_count == false ? 1 : 0;
}

}  // namespace allstep::detail
