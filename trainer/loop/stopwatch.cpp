#include "trainer/loop/stopwatch.h"

#include <allstep/gather.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/cpus.h"
#include "runtime/api/internal.h"
#include "trainer/report/text.h"
#include "trainer/report/waiting.h"

namespace allstep::trainer {

Stopwatch::Stopwatch(Group group)
    : group_(std::move(group)), generation_(group_.state().connection.generation) {
  if (group_.device().is_cpu()) return;
  step_timer_.emplace(group_.device());
  if (group_.size() > 1) wait_timer_ = std::make_shared<detail::DeviceTimer>(group_.device());
}

void Stopwatch::start() {
  started_ = Clock::now();
  if (steps_ == 0) first_start_ = started_;
  waited_before_ = group_.time_waited();
  if (!step_timer_) return;
  step_begun_ = step_timer_->begin();
  group_.state().profiler.wait_timer = wait_timer_;
}

void Stopwatch::stop(std::int64_t samples, double loading) {
  ++steps_;
  loading_ += loading;
  if (step_timer_) {
    group_.state().profiler.wait_timer = nullptr;
    step_timer_->end(std::move(*step_begun_), samples);
    return;
  }
  on_host_.items += samples;
  on_host_.seconds += detail::Seconds(Clock::now() - started_).count();
  waited_ += group_.time_waited() - waited_before_;
}

Stopwatch::Totals Stopwatch::all_steps() { return step_timer_ ? step_timer_->wait() : on_host_; }

double Stopwatch::samples_per_second() const {
  const Totals known = step_timer_ ? step_timer_->finished() : on_host_;
  return known.seconds > 0 ? static_cast<double>(known.items) / known.seconds : 0;
}

double Stopwatch::lap_samples_per_second() {
  const Totals before = std::exchange(at_lap_, all_steps());
  if (at_lap_.items == before.items) return samples_per_second();
  return static_cast<double>(at_lap_.items - before.items) / (at_lap_.seconds - before.seconds);
}

double Stopwatch::seconds_for(std::int64_t steps) const {
  return detail::Seconds((Clock::now() - first_start_) / steps_).count() *
         static_cast<double>(steps);
}

std::string Stopwatch::summary(const DistributedSampler& sampler) {
  if (steps_ == 0) return "";
  const double total = all_steps().seconds;
  std::string text = concat(counted(steps_, "step"), " in ", duration_text(total), ": ",
                            rate_text(samples_per_second()), " samples/s");
  // Ranks that came at different times cannot compare their waits.
  if (group_.size() == 1 || group_.state().connection.generation != generation_) return text;
  const double waited = wait_timer_ ? wait_timer_->wait().seconds : waited_.count();
  // The cores of the machine, since this rank may be pinned to some.
  const auto cores = std::min<std::int64_t>(::sysconf(_SC_NPROCESSORS_CONF), detail::cpu_quota());
  Waiting waiting{.seconds = total,
                  .balanced = sampler.partitioner()->balances(),
                  .one_host = group_.local_size() == group_.size(),
                  .more_ranks_than_cores = group_.local_size() > cores};
  const std::vector<double> shares = sampler.shares();
  for (int rank = 0; const Value& times : gather_each(group_, Tuple{waited, loading_})) {
    waiting.ranks.push_back({group_.state().global_rank(rank), times[std::size_t{0}].as<double>(),
                             times[1].as<double>(), shares[rank]});
    ++rank;
  }
  return concat(text, '\n', waiting.text());
}

}  // namespace allstep::trainer
