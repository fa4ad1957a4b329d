#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>
#include <allstep/sampler.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/step/random.h"

namespace allstep {

using detail::concat;

DistributedSampler::DistributedSampler(const Group& group, std::int64_t size,
                                       const SamplerOptions& options)
    : DistributedSampler(group.rank(), group.size(), size, options) {}

DistributedSampler::DistributedSampler(int rank, int ranks, std::int64_t size,
                                       const SamplerOptions& options)
    : rank_(rank), ranks_(ranks), size_(size), options_(options) {
  if (rank < 0 || rank >= ranks) throw Error(concat("there is no rank ", rank, " among ", ranks));
  if (size < 0) throw Error(concat("a data set cannot have ", size, " samples"));
  if (options.batch_size < 1) {
    throw Error(concat("batch_size must be at least 1, not ", options.batch_size));
  }
  if (options.min_batch < 1 || options.min_batch > options.batch_size) {
    throw Error(concat("min_batch must be between 1 and the batch size of ", options.batch_size,
                       ", not ", options.min_batch));
  }
  steps_ = size / options.batch_size;
  const std::int64_t rest = options.drop_last ? 0 : size % options.batch_size;
  if (rest >= options.min_batch || (rest > 0 && steps_ == 0)) ++steps_;
}

std::vector<DistributedSampler::Indices> DistributedSampler::epoch(std::int64_t epoch) const {
  if (epoch < 0) throw Error(concat("there is no epoch ", epoch));
  const at::Tensor order =
      options_.shuffle
          ? at::randperm(size_, detail::make_cpu_generator(options_.seed + epoch), at::kLong)
          : at::arange(size_, at::kLong);
  const auto* samples = order.const_data_ptr<std::int64_t>();
  std::vector<Indices> shares;
  for (auto step = std::max<std::int64_t>(start_->step - epoch * steps_, 0); step < steps_;
       ++step) {
    const std::int64_t begin = step * options_.batch_size;
    const bool takes_rest = step + 1 == steps_ && !options_.drop_last;
    const std::int64_t end = takes_rest ? size_ : begin + options_.batch_size;
    Indices& share = shares.emplace_back();
    for (std::int64_t at = begin + rank_; at < end; at += ranks_) share.push_back(samples[at]);
  }
  return shares;
}

void DistributedSampler::seek(std::int64_t steps) {
  if (steps < 0) throw Error(concat("a sampler cannot seek to step ", steps));
  *start_ = {steps, start_->seeks + 1};
}

std::int64_t DistributedSampler::first_epoch() const {
  return steps_ == 0 ? 0 : start_->step / steps_;
}

void DistributedSampler::reset() {
  if (std::exchange(seeks_seen_, start_->seeks) != start_->seeks) passes_ = 0;
  pass_ = epoch(first_epoch() + passes_++);
  position_ = 0;
}

std::optional<DistributedSampler::BatchRequestType> DistributedSampler::next(
    std::size_t /*unused_batch_size*/) {
  if (position_ == pass_.size()) return std::nullopt;
  const Indices& share = pass_[position_++];
  return BatchRequestType{{share.begin(), share.end()}};
}

Dict DistributedSampler::settings() const {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  return {{"size", size_},
          {"batch_size", options_.batch_size},
          {"shuffle", number(options_.shuffle)},
          {"seed", options_.seed},
          {"drop_last", number(options_.drop_last)},
          {"min_batch", options_.min_batch}};
}

void DistributedSampler::save_state(detail::StateWriter& writer) {
  writer.value("settings", settings());
}

void DistributedSampler::load_state(const detail::StateReader& reader) {
  const Value saved = reader.value("settings");
  for (const auto& [key, value] : settings()) {
    if (saved[key].as<std::int64_t>() != value.as<std::int64_t>()) {
      throw Error(concat("the sampler's ", key, " is ", value.as<std::int64_t>(), ", but was ",
                         saved[key].as<std::int64_t>(), " when the checkpoint was saved"));
    }
  }
  seek(reader.step());
}

}  // namespace allstep
