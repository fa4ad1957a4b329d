#include "runtime/data/partitioner.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "common/checksum.h"
#include "common/hash.h"
#include "runtime/data/epoch_order.h"
#include "runtime/verify/verifier.h"

namespace allstep::detail {
namespace {

/// Old periods serve a rank that is behind, or reads an epoch again. Beyond this many the oldest is
/// dropped, once all ranks are well past it.
constexpr std::size_t kMostPeriods = 64;

std::uint64_t hash_of_costs(const at::Tensor& costs) {
  if (!costs.defined()) return 0;
  return checksum({static_cast<const char*>(costs.const_data_ptr()), costs.nbytes()});
}

std::uint64_t hash_of_shares(const Shares& shares, std::uint64_t hash) {
  for (const double share : shares) hash = mix(hash, std::bit_cast<std::uint64_t>(share));
  return hash;
}

}  // namespace

BatchPartitioner::BatchPartitioner(Batching batching, const Members& members, bool by_id)
    : batching_(std::move(batching)),
      costs_hash_(hash_of_costs(batching_.options.costs)),
      members_(members) {
  const std::vector<double>& shares = batching_.options.shares;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    given_[by_id ? rank : members.id_of(rank)] = shares[rank];
  }
  follow(members);
}

void BatchPartitioner::follow(const Members& members) {
  const std::vector<double>& shares = batching_.options.shares;
  const double mean = shares.empty() ? 1
                                     : std::accumulate(shares.begin(), shares.end(), 0.0) /
                                           static_cast<double>(shares.size());
  std::vector<double> amounts;
  for (const int id : members.ids()) amounts.push_back(given_.contains(id) ? given_.at(id) : mean);
  const std::lock_guard lock(mutex_);
  members_ = members;
  initial_ = in_proportion_to(std::move(amounts));
  begin_with(initial_);
}

void BatchPartitioner::begin_with(Shares shares) {
  periods_hash_ = hash_of_shares(shares, 0);
  periods_ = {{0, std::make_shared<const Shares>(std::move(shares))}};
  partitioned_ = {};
}

void BatchPartitioner::start_over() {
  const std::lock_guard lock(mutex_);
  begin_with(*periods_.back().shares);
}

void BatchPartitioner::reseed(std::uint64_t seed) {
  const std::lock_guard lock(order_mutex_);
  if (seed_.exchange(seed) != seed) latest_order_.reset();
}

std::shared_ptr<EpochOrder> BatchPartitioner::order(std::int64_t epoch) {
  const std::lock_guard lock(order_mutex_);
  if (!latest_order_ || latest_order_->epoch() != epoch) {
    latest_order_.reset();  // Before the next one takes as much memory.
    latest_order_ = std::make_shared<EpochOrder>(batching_, seed_, epoch);
  }
  return latest_order_;
}

std::vector<std::int64_t> BatchPartitioner::share(EpochOrder& order, std::int64_t batch) {
  const std::vector<std::int64_t> samples =
      order.samples(batching_.samples_in(batch), batching_.samples_in(batch + 1));
  const std::int64_t position = order.epoch() * batching_.steps + batch;

  std::unique_lock lock(mutex_);
  partitioned_ = {std::min(partitioned_.lowest, position),
                  std::max(partitioned_.highest, position)};
  const auto next =
      std::ranges::upper_bound(periods_.begin() + 1, periods_.end(), position, {}, &Period::from);
  const std::shared_ptr<const Shares> shares = std::prev(next)->shares;
  const int rank = members_.rank();
  lock.unlock();

  const std::vector<SampleRange> units = units_of(std::ssize(samples));
  std::vector<std::int64_t> places;
  if (Verifier* verifier = Verifier::active(); verifier != nullptr && !micro_batcher_.is_fixed()) {
    places = verifier->split(std::ssize(samples), rank, static_cast<int>(shares->size()),
                             /*by_turns=*/true);
  } else if (batching_.options.costs.defined()) {
    const auto* all = batching_.options.costs.const_data_ptr<float>();
    std::vector<double> costs;
    for (const auto& [begin, end] : units) {
      double& cost = costs.emplace_back();
      for (std::int64_t at = begin; at < end; ++at) cost += all[samples[at]];
    }
    places = positions_by_cost(*shares, costs, rank);
  } else {
    places = positions_by_turns(sample_counts(*shares, std::ssize(units)), rank);
  }
  std::vector<std::int64_t> taken;
  for (const std::int64_t place : places) {
    taken.insert(taken.end(), samples.begin() + units[place].begin,
                 samples.begin() + units[place].end);
  }
  return taken;
}

std::vector<SampleRange> BatchPartitioner::units_of(std::int64_t samples) const {
  return micro_batcher_.is_fixed() ? micro_batcher_.cut({0, samples})
                                   : cut_evenly({0, samples}, samples);
}

Shares BatchPartitioner::shares() const {
  const std::lock_guard lock(mutex_);
  return *periods_.back().shares;
}

std::uint64_t BatchPartitioner::key() const {
  return mix(batching_.size, batching_.options.batch_size);
}

Dict BatchPartitioner::settings() const {
  const std::vector<double>& shares = batching_.options.shares;
  Dict values = batching_.settings(seed_);
  const std::lock_guard lock(mutex_);
  values.insert(values.end(),
                {{"shares", List(shares.begin(), shares.end())},
                 {"the checksum of costs", costs_hash_},
                 {"micro_batch_size", batching_.options.micro_batch_size},
                 {"balance", balances()},
                 {"the hash of the measured shares", balances() ? periods_hash_ : 0}});
  return values;
}

Value BatchPartitioner::measured_shares() const {
  if (!balances()) return {};
  const std::lock_guard lock(mutex_);
  const Shares& latest = *periods_.back().shares;
  return Dict{{"ids", List(members_.ids().begin(), members_.ids().end())},
              {"shares", List(latest.begin(), latest.end())}};
}

void BatchPartitioner::restore_shares(const Value& measured) {
  if (!balances() || measured.is_none()) return;
  const std::lock_guard lock(mutex_);
  const auto id_in = [](const Value& id) { return id.as<std::int64_t>(); };
  if (!std::ranges::equal(measured["ids"].as<List>(), members_.ids(), {}, id_in)) return;
  Shares shares;
  for (int rank = 0; rank < members_.size(); ++rank) {
    shares.push_back(measured["shares"][rank].as<double>());
  }
  begin_with(std::move(shares));
}

void BatchPartitioner::Review::conclude(std::span<const double> speeds, Positions to_any_rank) {
  std::deque<Period>& periods = partitioner_->periods_;
  partitioner_->partitioned_.lowest = INT64_MAX;
  const Shares& now = *periods.back().shares;
  // A rank keeps two samples of a batch, as BatchNorm needs, or one fixed micro-batch.
  const SamplerOptions& options = partitioner_->batching_.options;
  const double least = static_cast<double>(std::max<std::int64_t>(options.micro_batch_size, 2)) /
                       static_cast<double>(options.batch_size);
  Shares next = rebalanced(now, partitioner_->initial_, speeds, least);
  if (next == now) return;

  const std::int64_t from = std::max(to_any_rank.highest + 1, periods.back().from);
  partitioner_->periods_hash_ = hash_of_shares(next, mix(partitioner_->periods_hash_, from));
  if (periods.back().from == from) periods.pop_back();
  periods.push_back({from, std::make_shared<const Shares>(std::move(next))});
  if (periods.size() > kMostPeriods && to_any_rank.lowest >= periods[kMostPeriods / 2].from) {
    periods.pop_front();
  }
}

}  // namespace allstep::detail
