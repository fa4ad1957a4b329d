#include "runtime/data/balancer.h"

#include <algorithm>
#include <limits>

#include "common/seconds.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

constexpr int kStepsBetweenReviews = 8;
constexpr Seconds kTimeBetweenReviews{0.1};

/// Ranks may have different samplers, so the review has a fixed number of slots for the positions
/// that they have reached. Two samplers that share a slot only change their shares later than they
/// could.
constexpr std::size_t kReviewSlots = 31;

}  // namespace

bool Balancer::note_step(double own_weight) {
  clock_.end_lap(own_weight);
  return ++steps_ > kStepsBetweenReviews &&
         std::chrono::steady_clock::now() - reviewed_ >= kTimeBetweenReviews;
}

double Balancer::take_speed() {
  steps_ = 1;
  reviewed_ = std::chrono::steady_clock::now();
  std::vector<WorkClock::Lap> laps = clock_.take_laps();
  if (laps.size() < kStepsBetweenReviews / 2) return 0;
  // The longest laps hold what smaller shares would not shorten: a save, a log, a compilation.
  std::ranges::sort(laps, {}, &WorkClock::Lap::seconds);
  laps.resize(laps.size() - (laps.size() + 7) / 8);
  WorkClock::Lap total;
  for (const auto& [seconds, weight] : laps) {
    total.seconds += seconds;
    total.weight += weight;
  }
  return total.seconds > 0 ? total.weight / total.seconds : 0;
}

void Balancer::review(Comm& group, Balancer* balancer,
                      const std::vector<BatchPartitioner*>& partitioners, const Call& call) {
  const int ranks = group.host().size();
  const auto slot_of = [&](const BatchPartitioner* partitioner) {
    return ranks + 2 * (partitioner->key() % kReviewSlots);
  };
  std::vector<double> highest(ranks + 2 * kReviewSlots, std::numeric_limits<double>::lowest());
  highest[group.host().rank()] = balancer != nullptr ? balancer->take_speed() : 0;
  std::vector<BatchPartitioner::Review> reviews;
  for (BatchPartitioner* partitioner : partitioners) {
    const BatchPartitioner::Positions own = reviews.emplace_back(*partitioner).partitioned();
    double* slot = &highest[slot_of(partitioner)];
    slot[0] = std::max(slot[0], -static_cast<double>(std::min(own.lowest, own.highest)));
    slot[1] = std::max(slot[1], static_cast<double>(own.highest));
  }
  highest = group.reduce(std::move(highest), ReduceOp::Max, call);
  for (std::size_t index = 0; index < partitioners.size(); ++index) {
    const double* slot = &highest[slot_of(partitioners[index])];
    reviews[index].conclude(std::span(highest).first(ranks), {static_cast<std::int64_t>(-slot[0]),
                                                              static_cast<std::int64_t>(slot[1])});
  }
}

}  // namespace allstep::detail
