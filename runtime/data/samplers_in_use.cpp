#include "runtime/data/samplers_in_use.h"

#include <allstep/gather.h>

#include <algorithm>
#include <iterator>
#include <map>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/data/balancer.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostSamplers = 256;
constexpr const char* kSamplerRemedy =
    "Some samples would be used twice and others never. Give the sampler the same data set and "
    "options on all ranks: it splits each batch by itself. Call set_epoch() and seek() on all "
    "ranks or none, and skip() a batch in place of leaving it out. A whole pass on one rank alone "
    "uses up an epoch there, unless set_epoch() follows.";
constexpr const char* kLoaderRemedy =
    "Some samples would be used twice and others never. Give all ranks the same data set and "
    "sampler, with a generator of the same seed or with none: the loader splits each batch.";

/// What the ranks must agree on, given what a sampler's tracker has described.
std::optional<Dict> shared_settings_of(const BatchPartitioner* partitioner,
                                       std::optional<Dict> place) {
  const bool shuffles = partitioner != nullptr && partitioner->batching().options.shuffle;
  if (!place && (partitioner == nullptr || !partitioner->balances())) return std::nullopt;
  Dict values = partitioner != nullptr ? partitioner->settings() : Dict();
  if (place) std::ranges::move(*place, std::back_inserter(values));
  // These two matter only through the order, and the checksum covers an order of the user's.
  std::erase_if(values, [&](const auto& field) {
    return !shuffles && (field.first == "seed" || field.first == "the epoch");
  });
  return values;
}

/// Why state for each sample cannot follow this sampler's shares, or null.
const char* obstacle_to_fixed_shares(const std::shared_ptr<BatchPartitioner>& partitioner) {
  const SamplerOptions& options = partitioner->batching().options;
  if (options.balance || options.costs.defined()) {
    return "state for each sample needs a position in the batch to stay on its rank, which a "
           "sampler's costs and balance prevent: give it fixed shares";
  }
  if (partitioner->micro_batcher().is_fixed()) {
    return "state for each sample needs the ranks to take single positions of a batch in turn: "
           "leave out the sampler's micro_batch_size";
  }
  return nullptr;
}

}  // namespace

SamplersInUse& SamplersInUse::of(Comm& group) {
  return group.attachments.get<SamplersInUse>(group);
}

SamplersInUse::SamplersInUse(Comm& group) : settings_(SharedSettings::of(group)) {
  settings_.declare_for_results = [this] { declare_for_evaluation(); };
  activity_->profiler = &group.profiler;
  group.profiler.on_wait = [this](bool waiting) { waiting ? begin_wait() : end_wait(); };
}

std::shared_ptr<CursorTracker> SamplersInUse::add(CursorTracker::Options options,
                                                  std::shared_ptr<BatchPartitioner> partitioner,
                                                  c10::Device device) {
  const std::lock_guard lock(mutex_);
  if (partitioner && partitioner->balances() && !balancer_) {
    balancer_ = std::make_shared<Balancer>(device);
    balancing_ = true;
  }
  if (entries_.size() >= kMostSamplers) {
    std::erase_if(entries_, [&](const Entry& entry) {
      if (entry.is_orphan()) settings_.forget(entry.topic);
      return entry.is_orphan();
    });
  }
  std::string topic = concat(partitioner ? "the DistributedSampler#" : "the DataLoader#", ++added_);
  entries_.push_back({std::make_shared<CursorTracker>(activity_, options), std::move(partitioner),
                      std::move(topic)});
  return entries_.back().tracker;
}

std::vector<std::shared_ptr<BatchPartitioner>> SamplersInUse::partitioners() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<BatchPartitioner>> found;
  for (const Entry& entry : entries_) {
    if (entry.partitioner && !entry.is_orphan()) found.push_back(entry.partitioner);
  }
  return found;
}

void SamplersInUse::follow(const Members& members) {
  for (const auto& partitioner : partitioners()) partitioner->follow(members);
}

void SamplersInUse::interrupt() {
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) entry.tracker->interrupt();
}

void SamplersInUse::start_over() {
  const std::lock_guard lock(mutex_);
  for (const auto& [tracker, partitioner, topic] : entries_) {
    tracker->start_over();
    if (partitioner) partitioner->start_over();
    settings_.forget(topic);
  }
}

void SamplersInUse::share_default_seeds(const Group& group, int source, const Call& call) {
  // A sampler is known by its sizes, and by how many of those sizes were made before it.
  std::map<std::string, Entry> unseeded;
  Dict seeds;
  std::map<std::uint64_t, int> counts;
  std::unique_lock lock(mutex_);
  for (const Entry& entry : entries_) {
    const std::optional<std::uint64_t> seed = entry.tracker->default_seed();
    if (!seed || entry.is_orphan()) continue;
    const std::uint64_t key = entry.partitioner ? entry.partitioner->key() : 0;
    seeds.emplace_back(concat(key, '/', counts[key]++), *seed);
    unseeded[seeds.back().first] = entry;
  }
  lock.unlock();
  const Value sources = broadcast(group, seeds, source, call.as("the samplers' seeds"));
  for (const auto& [name, entry] : unseeded) {
    const Value* seed = sources.find(name);
    if (seed == nullptr) continue;
    entry.tracker->set_default_seed(seed->as<std::int64_t>());
    if (entry.partitioner) entry.partitioner->reseed(seed->as<std::int64_t>());
  }
}

std::vector<std::int64_t> SamplersInUse::fixed_counts(std::int64_t samples, int ranks) {
  Shares shares = in_proportion_to(std::vector<double>(ranks));
  for (const auto& partitioner : partitioners()) {
    const Batching& batching = partitioner->batching();
    const std::int64_t last =
        batching.samples_in(batching.steps) - batching.samples_in(batching.steps - 1);
    if (samples != batching.options.batch_size && samples != last) continue;
    if (const char* obstacle = obstacle_to_fixed_shares(partitioner)) throw Error(obstacle);
    if (!batching.options.shares.empty()) shares = partitioner->shares();
  }
  return sample_counts(shares, samples);
}

void SamplersInUse::require_fixed_shares() {
  const auto all = partitioners();
  if (!all.empty() && std::ranges::all_of(all, obstacle_to_fixed_shares))
    throw Error(obstacle_to_fixed_shares(all.front()));
}

bool SamplersInUse::wants_balance(double own_weight) {
  if (!balancing_) return false;
  const std::lock_guard lock(mutex_);
  balancing_ = std::ranges::any_of(entries_, [](const Entry& entry) {
    return entry.partitioner && entry.partitioner->balances();
  });
  if (!balancing_) balancer_.reset();
  return balancer_ && balancer_->note_step(own_weight);
}

void SamplersInUse::balance(Comm& group, const Call& call) {
  const auto all = partitioners();
  std::vector<BatchPartitioner*> balanced;
  for (const auto& partitioner : all) {
    if (partitioner->balances()) balanced.push_back(partitioner.get());
  }
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Balancer> balancer = balancer_;
  lock.unlock();
  Balancer::review(group, balancer.get(), balanced, call);
}

void SamplersInUse::begin_wait() {
  if (!balancing_) return;
  const std::lock_guard lock(mutex_);
  if (balancer_) balancer_->clock().pause();
}

void SamplersInUse::end_wait() {
  if (!balancing_) return;
  const std::lock_guard lock(mutex_);
  if (balancer_) balancer_->clock().resume();
}

void SamplersInUse::declare_for_step() { declare(/*for_step=*/true); }
void SamplersInUse::declare_for_evaluation() { declare(/*for_step=*/false); }

void SamplersInUse::declare(bool for_step) {
  const std::lock_guard lock(mutex_);
  for (const std::string& topic : expired_topics_) settings_.forget(topic);
  expired_topics_.clear();
  const CursorTracker::Step step = usage(0);
  for (const auto& [tracker, partitioner, topic] : entries_) {
    auto values = shared_settings_of(partitioner.get(), for_step ? tracker->describe_step(step)
                                                                 : tracker->describe_evaluation());
    if (values) {
      settings_.declare(topic, std::move(*values), partitioner ? kSamplerRemedy : kLoaderRemedy);
    } else {
      settings_.forget(topic);
    }
  }
  std::erase_if(entries_, [&](const Entry& entry) {
    if (entry.is_orphan()) expired_topics_.push_back(entry.topic);
    return entry.is_orphan();
  });
}

void SamplersInUse::end_step(int micro_batches) {
  const std::lock_guard lock(mutex_);
  const CursorTracker::Step step = usage(micro_batches);
  activity_->epoch_just_ended = false;
  for (const Entry& entry : entries_) entry.tracker->end_step(step);
}

CursorTracker::Step SamplersInUse::usage(int micro_batches) const {
  CursorTracker::Step step{.micro_batches = micro_batches};
  for (const Entry& entry : entries_) {
    step.running_samplers += entry.tracker->is_running() ? 1 : 0;
    step.has_new_batches = step.has_new_batches || entry.tracker->has_new_batches();
  }
  return step;
}

}  // namespace allstep::detail
