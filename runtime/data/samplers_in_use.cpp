#include "runtime/data/samplers_in_use.h"

#include <algorithm>

#include "common/text.h"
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

void SamplersInUse::add(std::shared_ptr<SamplerProgress> progress) {
  const std::lock_guard lock(mutex_);
  if (entries_.size() >= kMostSamplers) {
    std::erase_if(entries_, [&](const Entry& entry) {
      if (entry.progress.use_count() > 1) return false;
      settings_.forget(entry.topic);
      return true;
    });
  }
  entries_.push_back({std::move(progress), concat("the DistributedSampler#", ++added_)});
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
