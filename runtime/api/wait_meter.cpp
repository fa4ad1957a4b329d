#include "runtime/api/wait_meter.h"

#include <allstep/gather.h>
#include <allstep/trace.h>
#include <unistd.h>

#include <algorithm>

#include "common/cpus.h"
#include "runtime/comm/comm.h"
#include "runtime/data/partitioner.h"
#include "runtime/data/samplers_in_use.h"

namespace allstep {
namespace detail {

WaitMeter::WaitMeter(Group group) : group_(std::move(group)) {
  if (!group_.device().is_cpu() && (group_.size() > 1 || group_.state().is_elastic()))
    device_waits_ = std::make_shared<DeviceTimer>(group_.device());
}

WaitMeter::Counts WaitMeter::now() const {
  const Profiler& profiler = group_.state().profiler;
  const Traffic traffic = group_.state().tensors().traffic();
  return {Seconds(Timeline::Clock::now().time_since_epoch()).count(), profiler.seconds_waited(),
          profiler.seconds_loading(), static_cast<double>(traffic.bytes),
          static_cast<double>(traffic.compressed_bytes)};
}

WaitMeter::Counts WaitMeter::so_far() const {
  if (!at_start_) return totals_;
  const Counts end = now();
  // A connection that has replaced another counts its bytes from zero.
  const Counts sent = end.bytes < at_start_->bytes ? Counts() : *at_start_;
  return {totals_.passed + end.passed - at_start_->passed,
          totals_.waited + end.waited - at_start_->waited,
          totals_.loading + end.loading - at_start_->loading,
          totals_.bytes + end.bytes - sent.bytes,
          totals_.compressed_bytes + end.compressed_bytes - sent.compressed_bytes};
}

void WaitMeter::start() {
  if (at_start_) return;
  at_start_ = now();
  if (device_waits_) group_.state().profiler.add_wait_timer(device_waits_);
}

void WaitMeter::stop() {
  totals_ = so_far();
  at_start_.reset();
  if (device_waits_) group_.state().profiler.remove_wait_timer(device_waits_);
}

Waiting WaitMeter::gather(std::optional<double> seconds, const Call& call) {
  const double idle = device_waits_ ? device_waits_->wait().seconds : 0;
  const Counts own = so_far();
  // The cores of the machine, since this rank may be pinned to some.
  const auto cores = std::min<std::int64_t>(::sysconf(_SC_NPROCESSORS_CONF), cpu_quota());
  const Tuple mine{seconds.value_or(own.passed),
                   device_waits_ ? idle : own.waited,
                   own.loading,
                   group_.local_size() > cores,
                   own.bytes,
                   own.compressed_bytes};
  const std::vector<Value> all = gather_each(group_, mine, call.as("the waiting times"));

  Waiting waiting{.seconds = std::max(all[0][std::size_t{0}].as<double>(), 1e-9),
                  .one_host = group_.local_size() == group_.size(),
                  .link_rate = group_.state().tensors().traffic().link_rate};
  std::vector<double> shares(all.size());
  for (const auto& partitioner : SamplersInUse::of(group_.state()).partitioners()) {
    if (partitioner->balances() && !std::exchange(waiting.balanced, true))
      shares = partitioner->shares();
  }
  for (int rank = 0; rank < group_.size(); ++rank) {
    const Value& times = all[rank];
    // A rank that has joined later has measured a shorter time.
    const double scale = waiting.seconds / std::max(times[std::size_t{0}].as<double>(), 1e-9);
    waiting.ranks.push_back({group_.state().global_rank(rank), scale * times[1].as<double>(),
                             scale * times[2].as<double>(), shares.at(rank)});
    waiting.more_ranks_than_cores = waiting.more_ranks_than_cores || times[3].as<bool>();
    waiting.bytes += times[4].as<double>();
    waiting.compressed_bytes += times[5].as<double>();
  }
  return waiting;
}

}  // namespace detail

LoopTimer::LoopTimer(Group group) : meter_(std::make_unique<detail::WaitMeter>(std::move(group))) {
  resume();
}

LoopTimer::~LoopTimer() = default;

void LoopTimer::pause() { meter_->stop(); }
void LoopTimer::resume() { meter_->start(); }

std::string LoopTimer::summary(const Call& call) {
  const detail::Waiting waiting = meter_->gather(std::nullopt, call);
  return waiting.loading_text() + '\n' +
         waiting.text({.more_loaders = "the loader's number of workers",
                       .turn_balance_on = "Turn on the sampler's balance",
                       .balance = "the sampler's balance",
                       .batch_size = "the batch size",
                       .narrow_wire = "the replica's wire to bfloat16"});
}

}  // namespace allstep
