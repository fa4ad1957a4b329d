#include "launcher/job/cause.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <set>

#include "common/text.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

constexpr std::size_t kQuotedLines = 12;
constexpr std::size_t kQuotedLineLength = 600;

/// What Gloo, NCCL and the TCPStore say when the fault is a peer's. Scripts that use them have no
/// status channel, so their stderr is all there is to go by.
constexpr auto kPeerIsGone = std::to_array<std::string_view>({
    "Connection closed by peer",
    "Connection reset by peer",
    "remote process exited",
    "Connection was likely closed",
});

/// Faults of the machine that reach a program as exceptions, like any mistake of its own: a GPU
/// that is broken, and a loader process that was killed, in torch's words and in the trainer's.
constexpr auto kMachineFaults = std::to_array<std::string_view>({
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "GPU is lost",
    "DataLoader worker (pid",
    "a loader process died",
});

bool failed_by_itself(const Exit& exit) {
  return exit.code != 0 && exit.code != kSavedCode && !exit.ended_by_launcher;
}

/// Ranks exits as the cause of a failure: a real failure first, then a worker that saved and
/// stopped, and last one that died of the launcher's signal.
int precedence(const Exit& exit) {
  if (failed_by_itself(exit)) return 0;
  if (exit.signal == SIGKILL) return 1;
  if (exit.code == kSavedCode) return 2;
  return exit.code != 0 ? 3 : 4;
}

const Exit* find_blamed(const std::vector<Exit>& exits, const Blame& blame, bool interrupted) {
  const auto found = std::ranges::find_if(exits, [&](const Exit& exit) {
    if (blame.rank) return exit.rank == *blame.rank;
    return exit.code != 0 && (interrupted || !exit.ended_by_launcher) && !find_blame(exit);
  });
  return found == exits.end() ? nullptr : &*found;
}

std::string name(const Exit& exit) {
  return concat("rank ", exit.rank, " (pid ", exit.pid, " on ", exit.host, ')');
}

std::string quote(const Exit& exit, std::string_view heading) {
  if (exit.stderr_tail.empty()) return {};
  return concat("\n  ", heading, ":\n    ", replace_all(exit.stderr_tail, "\n", "\n    "));
}

std::string describe_end(const Exit& exit) {
  if (exit.frozen) return "was frozen by a stop signal, and has been killed";
  if (exit.given_up) return "did not answer the other ranks, and has been killed";
  if (exit.signal == 0) return concat("exited with code ", exit.code);
  if (exit.signal != SIGKILL) return "was killed by " + signal_name(exit.signal);
  return exit.ended_by_launcher ? "did not stop within --shutdown-timeout, and has been killed"
                                : "was killed by SIGKILL, perhaps for lack of memory";
}

}  // namespace

std::string last_lines(std::string_view tail) {
  Words lines;
  while (!tail.empty() && lines.size() < kQuotedLines) {
    const auto start = tail.rfind('\n') + 1;
    std::string_view raw = tail.substr(start);
    tail = tail.substr(0, start == 0 ? 0 : start - 1);
    while (raw.ends_with('\r')) raw.remove_suffix(1);
    std::string line = without_escapes(raw.substr(raw.rfind('\r') + 1));
    // A long line keeps its end, which is where an error gives its cause.
    if (line.size() > kQuotedLineLength) {
      line.replace(kQuotedLineLength / 2, line.size() - kQuotedLineLength, " ... ");
    }
    if (!trim(line).empty()) lines.insert(lines.begin(), std::move(line));
  }
  return join(lines, "\n");
}

Ending classify(const Exit& exit) {
  const auto said = [&](std::string_view phrase) { return contains(exit.stderr_tail, phrase); };
  if (exit.given_up || std::ranges::any_of(kMachineFaults, said)) return Ending::Lost;
  // Signals are read from the exit code, so that a shell script around the program hides none.
  const auto died_of = [&](int signal) { return exit.code == signal_code(signal); };
  if (std::ranges::any_of(std::array{SIGSEGV, SIGBUS, SIGILL, SIGFPE}, died_of))
    return Ending::Crash;
  const bool killed = exit.signal != 0 || died_of(SIGKILL) || died_of(SIGTERM);
  return killed && !died_of(SIGABRT) ? Ending::Lost : Ending::Error;
}

std::optional<Blame> find_blame(const Exit& exit) {
  // An uncaught C++ exception aborts. Any other signal came from outside, whatever was said before.
  if (exit.code == 0 || (exit.signal != 0 && exit.signal != SIGABRT)) return std::nullopt;
  if (exit.blamed_rank >= 0 && exit.blamed_rank != exit.rank) {
    return Blame{exit.blamed_rank, exit.blamed_timed_out};
  }
  const auto said = [&](std::string_view phrase) { return contains(exit.stderr_tail, phrase); };
  if (std::ranges::any_of(kPeerIsGone, said)) return Blame{};
  return std::nullopt;
}

std::optional<Cause> find_cause(const std::vector<Exit>& exits, bool interrupted) {
  const auto first = std::ranges::min_element(exits, {}, [&](const Exit& exit) {
    // The launcher kills a worker that stays frozen, which is then where the failure began.
    return exit.frozen ? 0 : precedence(exit);
  });
  if (first == exits.end() || first->code == 0) return std::nullopt;

  const Exit* culprit = &*first;
  for (std::set<int> seen{culprit->rank}; const auto blame = find_blame(*culprit);) {
    const Exit* blamed = find_blamed(exits, *blame, interrupted);
    if (blamed == nullptr || !seen.insert(blamed->rank).second) break;
    if (!failed_by_itself(*blamed) && !(interrupted && blamed->code != 0)) {
      return Cause{*blamed, *culprit};
    }
    culprit = blamed;
  }
  return Cause{*culprit};
}

std::string describe(const Cause& cause) {
  const Exit& culprit = cause.culprit;
  const std::string own_words = quote(culprit, "its last lines on stderr");
  if (!cause.reporter) return concat(name(culprit), ' ', describe_end(culprit), own_words);
  const std::string what =
      culprit.frozen  ? describe_end(culprit)
      : culprit.asked ? "did not answer the other ranks, and has been stopped"
                      : concat(describe_end(culprit), " while other ranks still waited for it");
  return concat(name(culprit), ' ', what, own_words,
                quote(*cause.reporter, name(*cause.reporter) + " noticed"));
}

}  // namespace allstep::launcher
