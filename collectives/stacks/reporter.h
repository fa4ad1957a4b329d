#pragma once

#include <functional>
#include <string>

#include "common/seconds.h"

// A thread that shows where this process is, and notices when it makes no progress. It gives the
// stacks to allstep's launcher, and under any other prints them itself.
//
// Stacks belong to the process and not to a group, and a rank can hang before it has a group or
// after it has closed the last. So there is one such thread, which lasts as long as the process.
namespace allstep::detail::stacks {

/// Starts the thread if allstep's launcher has started this process.
void serve_launcher();

/// Says that the calling thread has joined a job of `size` ranks. From now on `timeout` without
/// progress is a stall.
void watch_progress(int rank, int size, Seconds timeout);

/// For each collective, and throughout a wait that has a deadline of its own.
void note_progress();
/// Allows `extra` time until the next progress.
void expect_long_work(Seconds extra);

/// Says that a peer has warned of this rank.
void note_awaited();

/// Returns a stack_paragraph() for each of an interpreter's threads, and may add `native()`.
using Interpreter = std::string (*)(const std::function<std::string()>& native);

/// Returns once the former interpreter is no longer in use. Null is none.
void set_interpreter(Interpreter interpreter);

}  // namespace allstep::detail::stacks
