#pragma once

#include <cstdint>
#include <span>
#include <vector>

// How a batch is split. Every rank must get the same answers, so there is only arithmetic here that
// all machines round alike.
namespace allstep::detail {

/// Each rank's part of a batch. They add up to 1.
using Shares = std::vector<double>;

Shares in_proportion_to(std::vector<double> amounts);

/// How many of `samples` each rank takes. Lower ranks win ties.
std::vector<std::int64_t> sample_counts(const Shares& shares, std::int64_t samples);

/// The positions in a batch that `rank` takes, if the ranks take turns until each has its count.
std::vector<std::int64_t> positions_by_turns(std::span<const std::int64_t> counts, int rank);

/// The positions in a batch that `rank` takes, if each sample, dearest first, goes to the rank that
/// lacks most of its share of the total cost.
std::vector<std::int64_t> positions_by_cost(const Shares& shares, std::span<const double> costs,
                                            int rank);

/// Shares that are half way from `now` to those in proportion to `speeds`, or `now` if that would
/// gain little. A rank's share does not fall below `least`, or rise above twice its `initial` one.
/// A rank whose speed is 0, for unknown, keeps what it has.
Shares rebalanced(const Shares& now, const Shares& initial, std::span<const double> speeds,
                  double least);

}  // namespace allstep::detail
