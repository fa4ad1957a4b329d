#include "runtime/comm/profiler.h"

#include <ATen/record_function.h>
#include <allstep/trace.h>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/device_timer.h"

namespace allstep {

void detail::Profiler::time_wait(const std::function<void()>& wait) {
  std::optional<c10::Event> on_device;
  if (wait_timer) on_device = wait_timer->begin();
  const auto begin = Timeline::Clock::now();
  if (on_wait) on_wait(true);
  wait();
  if (on_wait) on_wait(false);
  if (on_device) wait_timer->end(std::move(*on_device));
  seconds_waited_ += Seconds(Timeline::Clock::now() - begin).count();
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
