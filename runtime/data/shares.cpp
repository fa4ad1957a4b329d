#include "runtime/data/shares.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace allstep::detail {
namespace {

/// A larger share needs more memory, which a GPU may not have.
constexpr double kMostGrowth = 2;
/// Shares change only if some rank has this many times what it should. Less is likely to be noise.
constexpr double kLeastExcess = 1.03;
constexpr int kBisections = 60;

std::vector<std::int64_t> places_by_descending(std::span<const double> values) {
  std::vector<std::int64_t> places(values.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::stable_sort(places, std::greater(),
                           [&](std::int64_t place) { return values[place]; });
  return places;
}

Shares shares_for_speeds(const Shares& now, const Shares& initial, std::span<const double> speeds,
                         double least) {
  const auto done_within = [&](double seconds) {
    Shares done = now;
    for (std::size_t rank = 0; rank < now.size(); ++rank) {
      if (speeds[rank] == 0) continue;
      done[rank] = std::clamp(seconds * speeds[rank], std::min(initial[rank], least),
                              kMostGrowth * initial[rank]);
    }
    return done;
  };
  double too_short = 0;
  double enough = 0;
  for (const double speed : speeds) enough = std::max(enough, speed > 0 ? 1 / speed : 0);
  for (int round = 0; round < kBisections; ++round) {
    const double middle = (too_short + enough) / 2;
    const Shares done = done_within(middle);
    (std::accumulate(done.begin(), done.end(), 0.0) < 1 ? too_short : enough) = middle;
  }
  return in_proportion_to(done_within(enough));
}

}  // namespace

Shares in_proportion_to(std::vector<double> amounts) {
  const double total = std::accumulate(amounts.begin(), amounts.end(), 0.0);
  for (double& amount : amounts) {
    amount = total > 0 ? amount / total : 1 / static_cast<double>(amounts.size());
  }
  return amounts;
}

std::vector<std::int64_t> sample_counts(const Shares& shares, std::int64_t samples) {
  std::vector<std::int64_t> counts;
  std::vector<double> remainders;
  std::int64_t left = samples;
  for (const double share : shares) {
    const double exact = share * static_cast<double>(samples);
    left -= counts.emplace_back(static_cast<std::int64_t>(exact));
    remainders.push_back(exact - static_cast<double>(counts.back()));
  }
  for (const std::int64_t rank : places_by_descending(remainders)) {
    if (left-- > 0) ++counts[rank];
  }
  return counts;
}

std::vector<std::int64_t> positions_by_turns(std::span<const std::int64_t> counts, int rank) {
  std::vector<std::int64_t> positions;
  std::int64_t position = 0;
  for (std::int64_t turn = 0; turn < counts[rank]; ++turn) {
    for (int other = 0; other < std::ssize(counts); ++other) {
      if (other == rank) positions.push_back(position);
      if (turn < counts[other]) ++position;
    }
  }
  return positions;
}

std::vector<std::int64_t> positions_by_cost(const Shares& shares, std::span<const double> costs,
                                            int rank) {
  const double total = std::accumulate(costs.begin(), costs.end(), 0.0);
  // Samples that cost nothing would all go to one rank.
  const double least = total > 0 ? total * 1e-6 / static_cast<double>(costs.size()) : 1;
  const double charged = total + least * static_cast<double>(costs.size());
  std::priority_queue<std::pair<double, int>> lacking;  // With the rank negated.
  for (int other = 0; other < std::ssize(shares); ++other) {
    if (shares[other] > 0) lacking.emplace(shares[other] * charged, -other);
  }
  std::vector<std::int64_t> positions;
  for (const std::int64_t position : places_by_descending(costs)) {
    const auto [lack, taker] = lacking.top();
    lacking.pop();
    lacking.emplace(lack - costs[position] - least, taker);
    if (-taker == rank) positions.push_back(position);
  }
  std::ranges::sort(positions);
  return positions;
}

Shares rebalanced(const Shares& now, const Shares& initial, std::span<const double> speeds,
                  double least) {
  Shares next = shares_for_speeds(now, initial, speeds, least);
  bool gains = false;
  for (std::size_t rank = 0; rank < now.size(); ++rank) {
    gains = gains || now[rank] > kLeastExcess * next[rank];
    next[rank] = (now[rank] + next[rank]) / 2;
  }
  return gains ? next : now;
}

}  // namespace allstep::detail
