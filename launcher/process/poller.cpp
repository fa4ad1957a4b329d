#include "launcher/process/poller.h"

#include <algorithm>

#include "common/socket.h"

namespace allstep::launcher {

void Poller::watch(int descriptor, short events) {
  if (descriptor >= 0) watched_.push_back({.fd = descriptor, .events = events});
}

void Poller::wake_at(Time time) { deadline_ = std::min(deadline_, time); }

void Poller::wait() {
  const auto now = Clock::now();
  detail::net::wait_for(watched_, std::clamp(deadline_, now, now + Clock::kTick) - now);
  std::erase_if(watched_, [](const pollfd& entry) { return entry.revents == 0; });
  std::ranges::sort(watched_, {}, &pollfd::fd);
}

bool Poller::ready(int descriptor) const {
  return std::ranges::binary_search(watched_, descriptor, {}, &pollfd::fd);
}

}  // namespace allstep::launcher
