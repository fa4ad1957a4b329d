#include <allstep/stop_signal.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "runtime/context/training_context.h"

namespace allstep {
namespace {

constexpr std::array kSignals{SIGTERM, SIGINT, SIGHUP, SIGUSR1};

// A signal handler can reach nothing but globals.
std::atomic<unsigned> signals_received = 0;
std::atomic<pid_t> listening_process = 0;
std::array<struct sigaction, kSignals.size()> replaced_actions{};

std::mutex listeners_mutex;
int listeners = 0;

struct sigaction& replaced_action(int signal) {
  return replaced_actions[std::ranges::find(kSignals, signal) - kSignals.begin()];
}

// A child is told apart here and not at the fork, since the signal may come first.
void take_signal(int signal) {
  if (::getpid() == listening_process) {
    ++signals_received;
  } else if (signal != SIGUSR1) {  // A scheduler's warning to all processes must spare the loaders.
    ::sigaction(signal, &replaced_action(signal), nullptr);
    ::raise(signal);
  }
}

}  // namespace

StopSignal::StopSignal(Group group)
    : group_(std::move(group)), signals_before_(signals_received), process_(::getpid()) {
  const std::lock_guard lock(listeners_mutex);
  listeners = listening_process.exchange(process_) == process_ ? listeners + 1 : 1;
  struct sigaction action{};
  action.sa_handler = take_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : kSignals) {
    struct sigaction current{};
    ::sigaction(signal, nullptr, &current);
    if (current.sa_handler != take_signal) replaced_action(signal) = current;
    if (signal != SIGHUP || current.sa_handler != SIG_IGN) ::sigaction(signal, &action, nullptr);
  }
}

StopSignal::~StopSignal() {
  if (::getpid() != process_) return;
  const std::lock_guard lock(listeners_mutex);
  if (--listeners > 0) return;
  for (const int signal : kSignals) ::sigaction(signal, &replaced_action(signal), nullptr);
}

bool StopSignal::requested(const Call& call) const {
  auto& context = detail::TrainingContext::of(group_.state());
  const auto counted = context.count_deferring_calls(group_.state());
  try {
    context.is_stopping = group_.any(signals_received != signals_before_, call.as("stop signal"));
    if (context.is_stopping) context.peer_errors_to_defer = 0;
    return context.is_stopping;
  } catch (const PeerError&) {
    if (!context.defers_peer_error()) throw;
    return false;
  }
}

}  // namespace allstep
