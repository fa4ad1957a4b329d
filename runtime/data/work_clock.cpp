#include "runtime/data/work_clock.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include "common/seconds.h"

namespace allstep::detail {

void WorkClock::pause() {
  const std::lock_guard lock(mutex_);
  if (!marks_.empty()) mark(/*working=*/false);
}

void WorkClock::resume() {
  const std::lock_guard lock(mutex_);
  if (!marks_.empty()) mark(/*working=*/true);
}

void WorkClock::end_lap(double weight) {
  const std::lock_guard lock(mutex_);
  mark(/*working=*/true, weight);
}

std::vector<WorkClock::Lap> WorkClock::take_laps() {
  const std::lock_guard lock(mutex_);
  return std::exchange(laps_, {});
}

void WorkClock::mark(bool working, std::optional<double> lap_weight) {
  Mark& latest = marks_.emplace_back(Mark{Clock::now(), std::nullopt, working, lap_weight});
  if (!device_.is_cpu()) {
    latest.event.emplace(device_.type(), c10::EventFlag::BACKEND_DEFAULT)
        .record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  }
  const auto passed = [](const Mark& mark) { return !mark.event || mark.event->query(); };
  for (; marks_.size() > 1 && passed(marks_[0]) && passed(marks_[1]); marks_.pop_front()) {
    const Mark& begin = marks_[0];
    const Mark& end = marks_[1];
    if (begin.working) {
      seconds_ += begin.event ? begin.event->elapsedTime(*end.event) / 1e3
                              : Seconds(end.time - begin.time).count();
    }
    if (end.lap_weight) laps_.push_back({std::exchange(seconds_, 0), *end.lap_weight});
  }
}

}  // namespace allstep::detail
