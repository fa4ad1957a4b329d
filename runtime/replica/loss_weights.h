#pragma once

#include <allstep/replica.h>

#include <vector>

#include "runtime/comm/fused_all_reduce.h"

namespace allstep::detail {

inline constexpr std::size_t kMostTerms = 32;

bool are_weights(const std::vector<double>& weights);
/// Throws unless are_weights().
void check_weights(const std::vector<double>& weights, const Call& call);

/// One rank's weights as fields of a FusedSum. Those that check_weights() refuses count as nothing,
/// so that the rank can join the collective first, and all ranks hear of its error.
class WeightFields {
 public:
  WeightFields(FusedSum& sum, const std::vector<double>& weights);

  /// Each term's total. Collective, and throws, if the ranks have different numbers of terms.
  std::vector<double> totals(const FusedSum& sum, const Group& group, const Call& call) const;

 private:
  std::size_t terms_;
  FusedSum::Field ranks_with_terms_;
  FusedSum::Field all_terms_;
  FusedSum::Field squared_terms_;
  std::array<FusedSum::Field, kMostTerms> weights_{};
};

}  // namespace allstep::detail
