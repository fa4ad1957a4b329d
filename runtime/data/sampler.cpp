#include <allstep/sampler.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/data/progress.h"
#include "runtime/data/samplers_in_use.h"

namespace allstep {
namespace {

using detail::concat;

bool is_amount(double amount) { return amount >= 0 && std::isfinite(amount); }

/// `ranks` is unset if they may be others than those that the shares were written for.
void check_shares(const std::vector<double>& shares, std::optional<int> ranks) {
  if (shares.empty()) return;
  if (ranks && std::ssize(shares) != *ranks) {
    throw Error(concat("shares needs a number for each of the ", *ranks, " ranks, but has ",
                       shares.size()));
  }
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!std::ranges::all_of(shares, is_amount) || total == 0 || !is_amount(total)) {
    throw Error(concat("shares must be finite, not negative and not all 0, but are ",
                       detail::join(shares)));
  }
}

/// A copy, in float32 on the CPU.
at::Tensor checked_costs(const at::Tensor& given, std::int64_t size) {
  if (!given.defined()) return {};
  if (given.dim() != 1 || given.numel() != size) {
    throw Error(concat("costs needs a number for each of the ", size, " samples, but has shape ",
                       given.sizes()));
  }
  at::Tensor costs = given.detach().to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true,
                                       at::MemoryFormat::Contiguous);
  const auto* first = costs.const_data_ptr<float>();
  if (const auto* bad = std::find_if_not(first, first + size, is_amount); bad != first + size) {
    throw Error(concat("costs must be finite and not negative, but that of sample ", bad - first,
                       " is ", *bad));
  }
  return costs;
}

detail::Batching checked_batching(std::int64_t size, SamplerOptions options) {
  if (size < 0) throw Error(concat("a data set cannot have ", size, " samples"));
  if (options.batch_size < 1) {
    throw Error(concat("batch_size must be at least 1, not ", options.batch_size));
  }
  if (options.min_batch < 1 || options.min_batch > options.batch_size) {
    throw Error(concat("min_batch must be between 1 and the batch size of ", options.batch_size,
                       ", not ", options.min_batch));
  }
  std::int64_t steps = size / options.batch_size;
  const std::int64_t rest = options.drop_last ? 0 : size % options.batch_size;
  if (rest >= options.min_batch || (rest > 0 && steps == 0)) ++steps;
  options.costs = checked_costs(options.costs, size);
  return {size, std::move(options), steps};
}

void check_epoch(std::int64_t epoch) {
  if (epoch < 0) throw Error(concat("there is no epoch ", epoch));
}

}  // namespace

DistributedSampler::DistributedSampler(const Group& group, std::int64_t size,
                                       const SamplerOptions& options) {
  detail::Comm& state = group.state();
  const int first_generation = state.is_elastic() ? 1 : 0;
  // The shares are then for the ranks that the job was started with, by their ids.
  const bool by_id = state.connection.generation > first_generation || state.is_joining() ||
                     (state.is_elastic() &&
                      std::ssize(options.shares) == state.connection.membership->ranks_started());
  check_shares(options.shares, by_id ? std::nullopt : std::optional(group.size()));
  progress_ = std::make_shared<detail::SamplerProgress>(checked_batching(size, options),
                                                        state.host().members(), by_id,
                                                        /*in_group=*/true);
  detail::SamplersInUse::of(state).add(progress_, group.device());
}

DistributedSampler::DistributedSampler(int rank, int ranks, std::int64_t size,
                                       const SamplerOptions& options) {
  if (rank < 0 || rank >= ranks) throw Error(concat("there is no rank ", rank, " among ", ranks));
  if (options.balance) throw Error("balance measures a group's steps: make the sampler from one");
  check_shares(options.shares, ranks);
  progress_ = std::make_shared<detail::SamplerProgress>(
      checked_batching(size, options), detail::Members(rank, ranks), /*shares_by_id=*/false,
      /*in_group=*/false);
}

std::int64_t DistributedSampler::steps_per_epoch() const { return progress_->batching().steps; }

std::vector<double> DistributedSampler::shares() const { return progress_->dealer().shares(); }

std::vector<DistributedSampler::Indices> DistributedSampler::epoch(std::int64_t epoch) const {
  check_epoch(epoch);
  detail::Dealer& dealer = progress_->dealer();
  const auto order = dealer.order(epoch);
  std::vector<Indices> listed;
  for (std::int64_t batch = progress_->list(epoch); batch < steps_per_epoch(); ++batch) {
    listed.push_back(dealer.share(*order, batch));
  }
  return listed;
}

DistributedSampler::Iterator DistributedSampler::begin() const {
  Iterator first;
  first.reading_ = std::make_shared<detail::Reading>(progress_, detail::Pass::Kind::Delivered);
  first.reading_->begin();
  ++first;
  return first;
}

DistributedSampler::Iterator& DistributedSampler::Iterator::operator++() {
  share_ = reading_->next();
  return *this;
}

void DistributedSampler::seek(std::int64_t steps) {
  if (steps < 0) throw Error(concat("a sampler cannot seek to step ", steps));
  progress_->seek(steps);
}

void DistributedSampler::set_epoch(std::int64_t epoch) {
  check_epoch(epoch);
  progress_->set_epoch(epoch);
}

std::int64_t DistributedSampler::first_epoch() const { return progress_->first_epoch(); }

void DistributedSampler::reset() {
  reading_.reset();
  reading_ = std::make_shared<detail::Reading>(progress_, detail::Pass::Kind::Requested);
  reading_->begin();
}

std::optional<DistributedSampler::BatchRequestType> DistributedSampler::next(
    std::size_t /*unused_batch_size*/) {
  const std::optional<Indices> share = reading_ ? reading_->next() : std::nullopt;
  if (!share) return std::nullopt;
  return BatchRequestType{{share->begin(), share->end()}};
}

void DistributedSampler::save_state(detail::StateWriter& writer) { progress_->save(writer); }
void DistributedSampler::load_state(const detail::StateReader& reader) { progress_->load(reader); }
void DistributedSampler::mark(std::int64_t step) { progress_->mark(step); }
void DistributedSampler::rewind() { progress_->rewind(); }

}  // namespace allstep
