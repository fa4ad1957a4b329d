#include <allstep/stop_signal.h>

#include <atomic>

#include "runtime/group/group_state.h"

namespace allstep {
namespace {

constexpr std::array kSignals{SIGTERM, SIGINT, SIGUSR1};

// A signal handler can reach nothing but a global.
std::atomic<unsigned> signals_received = 0;

void count_signal(int /*signal*/) { ++signals_received; }

}  // namespace

StopSignal::StopSignal(Group group) : group_(std::move(group)), signals_before_(signals_received) {
  struct sigaction action{};
  action.sa_handler = count_signal;
  action.sa_flags = SA_RESTART;
  for (std::size_t index = 0; index < kSignals.size(); ++index) {
    ::sigaction(kSignals[index], &action, &previous_[index]);
  }
}

StopSignal::~StopSignal() {
  for (std::size_t index = 0; index < kSignals.size(); ++index) {
    ::sigaction(kSignals[index], &previous_[index], nullptr);
  }
}

bool StopSignal::requested(const Call& call) const {
  try {
    return group_.any(signals_received != signals_before_, call.as("stop signal"));
  } catch (const PeerError&) {
    if (!group_.state().defers_loss()) throw;
    return false;
  }
}

}  // namespace allstep
