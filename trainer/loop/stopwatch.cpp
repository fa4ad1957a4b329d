#include "trainer/loop/stopwatch.h"

#include <utility>

#include "runtime/api/internal.h"
#include "trainer/report/remedies.h"
#include "trainer/report/text.h"

namespace allstep::trainer {

Stopwatch::Stopwatch(Group group)
    : group_(std::move(group)), generation_(group_.state().connection.generation), waits_(group_) {
  if (!group_.device().is_cpu()) step_timer_.emplace(group_.device());
}

void Stopwatch::start() {
  started_ = Clock::now();
  if (steps_ == 0) first_start_ = started_;
  waits_.start();
  if (step_timer_) step_begun_ = step_timer_->begin();
}

void Stopwatch::stop(std::int64_t samples, double loading) {
  ++steps_;
  group_.state().profiler.add_loading(loading);
  waits_.stop();
  if (step_timer_) {
    step_timer_->end(std::move(*step_begun_), samples);
    return;
  }
  on_host_.items += samples;
  on_host_.seconds += detail::Seconds(Clock::now() - started_).count();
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

std::string Stopwatch::summary() {
  if (steps_ == 0) return "";
  const double total = all_steps().seconds;
  std::string text = concat(counted(steps_, "step"), " in ", duration_text(total), ": ",
                            rate_text(samples_per_second()), " samples/s");
  // Ranks that came at different times cannot compare their waits.
  if (group_.size() == 1 || group_.state().connection.generation != generation_) return text;
  return concat(text, '\n', waits_.gather(total, {}).text(kConfigRemedies));
}

}  // namespace allstep::trainer
