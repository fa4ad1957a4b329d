#include "python/core/signals.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "common/deadline.h"
#include "common/text.h"

namespace allstep::python {
namespace {

constexpr detail::Seconds kLongWait{1};

/// A signal handler has raised an exception, which is set in the waiting thread.
struct Interrupted : Error {
  Interrupted() : Error("a wait was interrupted, so the group cannot be used any more") {}
};

struct WaitingThread {
  /// Since the first and the latest of a run of checks.
  std::optional<detail::Stopwatch> first_check;
  detail::Stopwatch last_check;
  bool is_in_last_wait = false;
  /// It runs signal handlers while its call has more collectives to make.
  bool is_in_mid_call = false;
};

thread_local WaitingThread waiting_thread;

}  // namespace

void check_signals() {
  WaitingThread& thread = waiting_thread;
  const bool is_new_wait = std::exchange(thread.last_check, {}).waited() > kLongWait;
  if (is_new_wait || !thread.first_check) thread.first_check.emplace();
  if (thread.first_check->waited() < kLongWait) return;

  const auto restore = c10::make_scope_exit([&thread, outer = thread] { thread = outer; });
  thread.is_in_mid_call = thread.is_in_mid_call || !thread.is_in_last_wait;
  thread.is_in_last_wait = false;
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw Interrupted();
}

void begin_call(const Call& call) {
  waiting_thread.first_check.reset();
  if (!waiting_thread.is_in_mid_call) return;
  throw Error(detail::concat(
      "a signal handler has called a collective at ", call.place(),
      " while this rank was waiting for others in the middle of a step, a save or a gather. Let "
      "the "
      "handler only set a flag, and have the loop agree on it with group.any(), or use "
      "allstep.StopSignal"));
}

LastWait::LastWait() : outer_(std::exchange(waiting_thread.is_in_last_wait, true)) {}
LastWait::~LastWait() { waiting_thread.is_in_last_wait = outer_; }

}  // namespace allstep::python
