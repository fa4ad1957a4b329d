#include "runtime/data/samplers_in_use.h"

#include <algorithm>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/data/balancer.h"
#include "runtime/data/progress.h"

namespace allstep::detail {
namespace {

constexpr std::size_t kMostSamplers = 256;
constexpr const char* kSamplerRemedy =
    "Some samples would be used twice and others never. Give the sampler the same data set and "
    "options on all ranks: it splits each batch by itself. Call set_epoch() and seek() on all "
    "ranks or none, and skip() a batch in place of leaving it out. A whole pass on one rank alone "
    "uses up an epoch there, unless set_epoch() follows.";

}  // namespace

SamplersInUse& SamplersInUse::of(Comm& group) {
  return group.attachments.get<SamplersInUse>(group);
}

SamplersInUse::SamplersInUse(Comm& group) : settings_(SharedSettings::of(group)) {
  settings_.declare_for_results = [this] { declare_for_evaluation(); };
  group.profiler.on_wait = [this](bool waiting) { waiting ? begin_wait() : end_wait(); };
}

void SamplersInUse::add(std::shared_ptr<SamplerProgress> progress, c10::Device device) {
  const std::lock_guard lock(mutex_);
  if (progress->dealer().balances() && !balancer_) {
    balancer_ = std::make_shared<Balancer>(device);
    balancing_ = true;
  }
  if (entries_.size() >= kMostSamplers) {
    std::erase_if(entries_, [&](const Entry& entry) {
      if (entry.progress.use_count() > 1) return false;
      settings_.forget(entry.topic);
      return true;
    });
  }
  entries_.push_back({std::move(progress), concat("the DistributedSampler#", ++added_)});
}

std::vector<std::shared_ptr<SamplerProgress>> SamplersInUse::all() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<SamplerProgress>> samplers;
  samplers.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    if (entry.progress.use_count() > 1) samplers.push_back(entry.progress);
  }
  return samplers;
}

void SamplersInUse::follow(const Members& members) {
  for (const auto& sampler : all()) sampler->dealer().follow(members);
}

void SamplersInUse::start_over() {
  const std::lock_guard lock(mutex_);
  for (const auto& [progress, topic] : entries_) {
    progress->start_over();
    settings_.forget(topic);
  }
}

std::vector<std::int64_t> SamplersInUse::fixed_counts(std::int64_t samples, int ranks) {
  Shares shares = in_proportion_to(std::vector<double>(ranks));
  for (const auto& sampler : all()) {
    const Batching& batching = sampler->batching();
    const std::int64_t last =
        batching.samples_in(batching.steps) - batching.samples_in(batching.steps - 1);
    if (samples != batching.options.batch_size && samples != last) continue;
    if (batching.options.balance || batching.options.costs.defined()) {
      throw Error(
          "state for each sample needs a position in the batch to stay on its rank, which a "
          "sampler's costs and balance prevent: give it fixed shares");
    }
    if (!batching.options.shares.empty()) shares = sampler->dealer().shares();
  }
  return sample_counts(shares, samples);
}

bool SamplersInUse::wants_balance(double own_weight) {
  if (!balancing_) return false;
  const std::lock_guard lock(mutex_);
  balancing_ = std::ranges::any_of(
      entries_, [](const Entry& entry) { return entry.progress->dealer().balances(); });
  if (!balancing_) balancer_.reset();
  return balancer_ && balancer_->note_step(own_weight);
}

void SamplersInUse::balance(Comm& group, const Call& call) {
  const auto samplers = all();
  std::vector<Dealer*> dealers;
  for (const auto& sampler : samplers) {
    if (sampler->dealer().balances()) dealers.push_back(&sampler->dealer());
  }
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Balancer> balancer = balancer_;
  lock.unlock();
  Balancer::review(group, balancer.get(), dealers, call);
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
  const int running = count_running();
  for (const auto& [progress, topic] : entries_) {
    auto values = for_step ? progress->in_use_for_step(running) : progress->in_use_for_evaluation();
    if (values) {
      settings_.declare(topic, std::move(*values), kSamplerRemedy);
    } else {
      settings_.forget(topic);
    }
  }
  std::erase_if(entries_, [&](const Entry& entry) {
    if (entry.progress.use_count() > 1) return false;
    expired_topics_.push_back(entry.topic);
    return true;
  });
}

void SamplersInUse::end_step(int replica, int micro_batches, const std::vector<double>& weights) {
  const std::lock_guard lock(mutex_);
  const StepRecord step{replica, micro_batches, weights.empty() ? 0 : weights[0]};
  const int running = count_running();
  bool fed = false;
  for (const Entry& entry : entries_) fed = entry.progress->end_step(step, running) || fed;
  if (!fed) return;
  for (const Entry& entry : entries_) entry.progress->passed_over();
}

int SamplersInUse::count_running() const {
  return std::ranges::count_if(entries_,
                               [](const Entry& entry) { return entry.progress->running(); });
}

}  // namespace allstep::detail
