#include "collectives/stacks/native_stack.h"

#include <execinfo.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <fstream>

#include "collectives/stacks/symbols.h"
#include "common/deadline.h"
#include "common/stack_protocol.h"

namespace allstep::detail::stacks {
namespace {

constexpr Seconds kWaitForHandler{1.5};

/// The system call in which a thread is blocked.
struct BlockedCall {
  std::int64_t number = -1;
  std::uint64_t first_argument = 0;
  std::uint64_t stack_pointer = 0;
  std::uint64_t next_instruction = 0;
};

/// What the asking thread and the signal's handler share. `stage` says which of them owns the rest.
struct Recording {
  enum class Stage { Idle, Asked, Running, Done };

  std::atomic<Stage> stage = Stage::Idle;
  BlockedCall call;
  std::array<void*, 64> frames{};
  int count = 0;
  const void* handlers_caller = nullptr;
};

using Stage = Recording::Stage;

// A signal handler can reach nothing but globals.
Recording recording;

bool advance_stage(Stage from, Stage to) {
  return recording.stage.compare_exchange_strong(from, to);
}

BlockedCall blocked_call(pid_t thread) {
  // The number, six arguments and two registers; see proc_pid_syscall(5).
  std::ifstream file(concat("/proc/self/task/", thread, "/syscall"));
  BlockedCall call;
  std::uint64_t other_argument = 0;
  file >> call.number >> std::hex >> call.first_argument;
  for (int index = 1; index < 6; ++index) file >> other_argument;
  file >> call.stack_pointer >> call.next_instruction;
  return file ? call : BlockedCall();
}

/// SA_RESTART does not cover sleep(), poll() and the like, and a rank that is only slow must not
/// wake early because it was looked at. So the thread is set back to make its call again.
void restart([[maybe_unused]] const BlockedCall& call, [[maybe_unused]] ucontext_t& context) {
#ifdef __x86_64__
  constexpr int kInstructionBytes = 2;
  auto& registers = context.uc_mcontext.gregs;
  const auto holds = [&](int name, std::uint64_t value) {
    return static_cast<std::uint64_t>(registers[name]) == value;
  };
  if (registers[REG_RAX] == -EINTR && holds(REG_RIP, call.next_instruction) &&
      holds(REG_RSP, call.stack_pointer) && holds(REG_RDI, call.first_argument)) {
    registers[REG_RAX] = call.number;
    registers[REG_RIP] -= kInstructionBytes;
  }
#endif
}

void record_stack(int /*signal*/, siginfo_t* /*info*/, void* context) {
  if (!advance_stage(Stage::Asked, Stage::Running)) return;
  const int error = errno;
  recording.count = backtrace(recording.frames.data(), recording.frames.size());
  recording.handlers_caller = __builtin_return_address(0);
  restart(recording.call, *static_cast<ucontext_t*>(context));
  recording.stage = Stage::Done;
  errno = error;
}

bool record(pid_t thread) {
  if (recording.stage == Stage::Running) return false;
  // The first call loads the unwinder, which a signal handler must not do.
  backtrace(recording.frames.data(), 1);
  struct sigaction action{};
  action.sa_sigaction = record_stack;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(native_stack_signal(), &action, nullptr);
  recording.call = blocked_call(thread);
  recording.stage = Stage::Asked;
  syscall(SYS_tgkill, getpid(), thread, native_stack_signal());
  Deadline deadline(kWaitForHandler);
  while (recording.stage != Stage::Done && !deadline.has_passed()) deadline.pause(Seconds(0.01));
  return !advance_stage(Stage::Asked, Stage::Idle) && recording.stage == Stage::Done;
}

}  // namespace

std::string native_stack(pid_t thread) {
  if (!record(thread)) {
    std::string place;
    std::ifstream(concat("/proc/self/task/", thread, "/wchan")) >> place;
    return no_stack(concat("its thread blocks signals, or is stuck in the kernel",
                           place.size() > 1 ? ", in " + place : ""));
  }
  std::span frames = std::span(recording.frames).first(recording.count);
  const auto delivery = std::ranges::find(frames, recording.handlers_caller);
  if (delivery != frames.end()) frames = {delivery + 1, frames.end()};
  Words lines;
  for (const void* frame : frames) {
    // All but the innermost are return addresses, which may lie beyond the calling function.
    lines.push_back(describe_address(static_cast<const char*>(frame) - (lines.empty() ? 0 : 1)));
  }
  return stack_paragraph("native stack", lines);
}

}  // namespace allstep::detail::stacks
