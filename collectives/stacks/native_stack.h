#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>

namespace allstep::detail::stacks {

/// Real-time signals, away from both ends of their range, where other libraries take theirs.
inline int native_stack_signal() { return SIGRTMIN + 13; }
inline int interpreter_stack_signal() { return SIGRTMIN + 14; }

/// The stack_paragraph() of another thread of this process, which a signal makes record it. One
/// thread at a time may call it.
std::string native_stack(pid_t thread);

}  // namespace allstep::detail::stacks
