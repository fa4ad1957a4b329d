#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>
#include <allstep/sampler.h>

#include "common/text.h"
#include "runtime/data/progress.h"
#include "runtime/group/group_state.h"
#include "runtime/step/random.h"

namespace allstep {
namespace {

using detail::concat;

detail::Batching checked_batching(std::int64_t size, const SamplerOptions& options) {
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
  return {size, options, steps};
}

void check_epoch(std::int64_t epoch) {
  if (epoch < 0) throw Error(concat("there is no epoch ", epoch));
}

}  // namespace

DistributedSampler::DistributedSampler(const Group& group, std::int64_t size,
                                       const SamplerOptions& options)
    : rank_(group.rank()),
      ranks_(group.size()),
      progress_(std::make_shared<detail::SamplerProgress>(checked_batching(size, options),
                                                          /*in_group=*/true)) {
  group.state().samplers.add(progress_);
}

DistributedSampler::DistributedSampler(int rank, int ranks, std::int64_t size,
                                       const SamplerOptions& options)
    : rank_(rank),
      ranks_(ranks),
      progress_(std::make_shared<detail::SamplerProgress>(checked_batching(size, options),
                                                          /*in_group=*/false)) {
  if (rank < 0 || rank >= ranks) throw Error(concat("there is no rank ", rank, " among ", ranks));
}

std::int64_t DistributedSampler::steps_per_epoch() const { return progress_->batching().steps; }

std::vector<DistributedSampler::Indices> DistributedSampler::epoch(std::int64_t epoch) const {
  check_epoch(epoch);
  return shares(epoch, progress_->list(epoch));
}

std::vector<DistributedSampler::Indices> DistributedSampler::shares(std::int64_t epoch,
                                                                    std::int64_t first) const {
  const detail::Batching& batching = progress_->batching();
  const SamplerOptions& options = batching.options;
  const at::Tensor order =
      options.shuffle
          ? at::randperm(batching.size, detail::make_cpu_generator(options.seed + epoch), at::kLong)
          : at::arange(batching.size, at::kLong);
  const auto* samples = order.const_data_ptr<std::int64_t>();
  std::vector<Indices> result;
  for (std::int64_t step = first; step < batching.steps; ++step) {
    const std::int64_t end = batching.samples_in(step + 1);
    Indices& share = result.emplace_back();
    for (std::int64_t at = batching.samples_in(step) + rank_; at < end; at += ranks_) {
      share.push_back(samples[at]);
    }
  }
  return result;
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
  const detail::Pass& pass = reading_->begin();
  pass_ = shares(pass.epoch, pass.first);
  position_ = 0;
}

std::optional<DistributedSampler::BatchRequestType> DistributedSampler::next(
    std::size_t /*unused_batch_size*/) {
  if (!reading_) return std::nullopt;
  if (position_ == pass_.size()) {
    reading_->end();
    return std::nullopt;
  }
  reading_->take();
  const Indices& share = pass_[position_++];
  return BatchRequestType{{share.begin(), share.end()}};
}

void DistributedSampler::save_state(detail::StateWriter& writer) { progress_->save(writer); }
void DistributedSampler::load_state(const detail::StateReader& reader) { progress_->load(reader); }

}  // namespace allstep
