#include "runtime/replica/loss_weights.h"

#include <allstep/gather.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace allstep::detail {
namespace {

bool is_weight(double weight) { return weight >= 0 && std::isfinite(weight); }

[[noreturn]] void refuse_term_counts(const Group& group, std::size_t mine, const Call& call) {
  std::vector<std::int64_t> counts;
  for (const Value& count : gather_each(group, mine, call)) {
    counts.push_back(count.as<std::int64_t>());
  }
  throw Error(concat("the ranks have different numbers of loss terms at ", call.place(), " (",
                     join(counts), "): give a term that a rank lacks a weight of 0"));
}

}  // namespace

bool are_weights(const std::vector<double>& weights) {
  return weights.size() <= kMostTerms && std::ranges::all_of(weights, is_weight);
}

void check_weights(const std::vector<double>& weights, const Call& call) {
  if (are_weights(weights)) return;
  if (weights.size() > kMostTerms) {
    throw Error(concat("the step at ", call.place(), " has ", weights.size(),
                       " loss terms, and the limit is ", kMostTerms,
                       ": add up those that share a weight"));
  }
  throw Error(concat("the weights at ", call.place(), " must be finite and not negative, but are ",
                     join(weights)));
}

WeightFields::WeightFields(FusedSum& sum, const std::vector<double>& weights)
    : terms_(weights.size() <= kMostTerms ? weights.size() : 0),
      ranks_with_terms_(sum.count(terms_ > 0)),
      all_terms_(sum.add(static_cast<double>(terms_))),
      squared_terms_(sum.add(static_cast<double>(terms_ * terms_))) {
  for (std::size_t term = 0; term < kMostTerms; ++term) {
    const double weight = term < terms_ && is_weight(weights[term]) ? weights[term] : 0;
    weights_.at(term) = sum.add(weight);
  }
}

std::vector<double> WeightFields::totals(const FusedSum& sum, const Group& group,
                                         const Call& call) const {
  // The numbers of terms are equal exactly if their variance is 0.
  if (sum[ranks_with_terms_] * sum[squared_terms_] != sum[all_terms_] * sum[all_terms_]) {
    refuse_term_counts(group, terms_, call);
  }
  std::vector<double> totals(
      static_cast<std::size_t>(sum[all_terms_] / std::max(sum[ranks_with_terms_], 1.0)));
  for (std::size_t term = 0; term < totals.size(); ++term) totals[term] = sum[weights_.at(term)];
  return totals;
}

}  // namespace allstep::detail
