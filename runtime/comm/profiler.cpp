#include "runtime/comm/profiler.h"

#include <ATen/record_function.h>
#include <allstep/trace.h>

#include <algorithm>
#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/device_timer.h"

namespace allstep {

void detail::Profiler::time_wait(const std::function<void()>& wait) {
  std::vector<std::pair<std::shared_ptr<DeviceTimer>, c10::Event>> on_device;
  std::unique_lock lock(mutex_);
  on_device.reserve(wait_timers_.size());
  for (const auto& timer : wait_timers_) on_device.emplace_back(timer, timer->begin());
  lock.unlock();
  const auto begin = Timeline::Clock::now();
  if (on_wait) on_wait(true);
  wait();
  if (on_wait) on_wait(false);
  for (auto& [timer, begun] : on_device) timer->end(std::move(begun));
  seconds_waited_ += Seconds(Timeline::Clock::now() - begin).count();
  timeline.add("wait", begin);
}

void detail::Profiler::add_wait_timer(std::shared_ptr<DeviceTimer> timer) {
  const std::lock_guard lock(mutex_);
  wait_timers_.push_back(std::move(timer));
}

void detail::Profiler::remove_wait_timer(const std::shared_ptr<DeviceTimer>& timer) {
  const std::lock_guard lock(mutex_);
  std::erase(wait_timers_, timer);
}

void detail::Profiler::end_load(const LoadStart& start) {
  const double seconds = Seconds(Timeline::Clock::now() - start.time).count();
  add_loading(std::max(seconds - (seconds_waited_ - start.seconds_waited), 0.0));
  timeline.add("data", start.time);
}

Span::Span(const Group& group, const char* name)
    : group_(group.state()), name_(name), begin_(std::chrono::steady_clock::now()) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  profiled_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
  profiled_->before(detail::concat("allstep::", name));
}

Span::~Span() { group_.profiler.timeline.add(name_, begin_); }

}  // namespace allstep
