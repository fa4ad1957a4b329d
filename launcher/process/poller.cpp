#include "launcher/process/poller.h"

#include <algorithm>
#include <cerrno>

#include "launcher/process/posix.h"

namespace allstep::launcher {

void Poller::watch(int descriptor, short events) {
  if (descriptor >= 0) watched_.push_back({.fd = descriptor, .events = events});
}

void Poller::wake_at(Time time) { deadline_ = std::min(deadline_, time); }

void Poller::wait() {
  const auto now = Clock::now();
  const auto left = std::clamp(deadline_, now, now + Clock::kTick) - now;
  const auto timeout = static_cast<int>(std::chrono::ceil<Duration>(left).count());
  if (poll(watched_.data(), watched_.size(), timeout) < 0 && errno != EINTR) throw_errno("poll");
  std::erase_if(watched_, [](const pollfd& entry) { return entry.revents == 0; });
  std::ranges::sort(watched_, {}, &pollfd::fd);
}

bool Poller::ready(int descriptor) const {
  return std::ranges::binary_search(watched_, descriptor, {}, &pollfd::fd);
}

}  // namespace allstep::launcher
