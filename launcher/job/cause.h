#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/text.h"
#include "launcher/protocol/message.h"

namespace allstep::launcher {

/// The last lines of a stream, fit to be quoted.
std::string last_lines(std::string_view tail);

/// Keeps a message about thousands of nodes or ranks readable.
template <typename Name>
std::string abridge(const std::vector<Name>& names) {
  constexpr std::size_t kMost = 32;
  if (names.size() <= kMost) return detail::join(names);
  return detail::concat(detail::join(std::span(names).first(kMost)), ", and ", names.size() - kMost,
                        " more");
}

enum class Ending {
  /// The worker or its loader process was killed from outside, or its hardware failed. Another
  /// worker need not meet the same.
  Lost,
  /// SIGSEGV or the like, which may be the program's fault or the machine's.
  Crash,
  /// The program chose its exit code, or aborted.
  Error,
};

/// How a worker ended whose exit code is not 0.
Ending classify(const Exit& exit);

/// Whom a failed worker blames.
struct Blame {
  /// Unset: some peer, as when PyTorch says that a connection was closed.
  std::optional<int> rank;
  /// The peer did not go away; it missed the deadline.
  bool timed_out = false;
};

std::optional<Blame> find_blame(const Exit& exit);

/// Why a generation of workers failed.
struct Cause {
  /// The worker with which the trouble began.
  Exit culprit;
  /// The worker that noticed, if the culprit did not fail by itself but hung or left early.
  std::optional<Exit> reporter;

  int code() const { return reporter ? reporter->code : culprit.code; }
};

/// Follows the blame from the first failure among `exits`, which are in the order seen. Returns
/// nothing if all succeeded. `interrupted`: the workers were stopped by a signal to a launcher.
std::optional<Cause> find_cause(const std::vector<Exit>& exits, bool interrupted);

std::string describe(const Cause& cause);

}  // namespace allstep::launcher
