#pragma once

#include "python/core/convert.h"

// When Python's signal handlers run during a call that waits for other ranks.
//
// As with Gloo, they wait for the call to return, so that a collective of theirs comes between two
// calls. But Ctrl-C must end a wait for a rank that hangs, so in a long wait they do run.
namespace allstep::python {

/// A group's interrupt check. Throws if a handler has, and leaves its exception set.
void check_signals();

/// For the start of each collective call. Throws if a handler makes it in the middle of another.
void begin_call(const Call& call);

/// While it lives, this thread waits for the last collective of its call, and holds no lock. So a
/// signal handler's collectives can follow that one.
class LastWait {
 public:
  LastWait();
  LastWait(const LastWait&) = delete;
  LastWait& operator=(const LastWait&) = delete;
  ~LastWait();

 private:
  bool outer_;
};

/// collective(), for an `action` that makes only one.
template <typename Action>
auto single_collective(const Action& action, const std::string& label) {
  const LastWait last_wait;
  return collective(action, label);
}

}  // namespace allstep::python
