#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/text.h"
#include "launcher/errors.h"
#include "launcher/logs/console.h"

namespace allstep::launcher {

/// A value of --redirects or --tee: masks of 1 for stdout and 2 for stderr.
struct StreamChoice {
  int everyone = 0;
  std::map<int, int> by_local_rank;

  bool has(int local_rank, StreamKind kind) const {
    const auto own = by_local_rank.find(local_rank);
    return ((own == by_local_rank.end() ? everyone : own->second) >> kind & 1) != 0;
  }
  bool any() const { return everyone != 0 || !by_local_rank.empty(); }
};

struct LogOptions {
  std::string folder;
  StreamChoice redirects;
  StreamChoice tee;
  /// The local ranks on the console. Empty: all.
  std::set<int> shown_ranks;
  /// Unset: torchrun's prefix on the lines of --tee, and none on others.
  std::optional<std::string> prefix;
  /// For each stream, lines that hold one of these are copied to a file of their own.
  std::array<Words, 2> duplicate_filters;
  /// Shows an error once, however many ranks print it.
  bool merge_errors = false;
  /// The terminal's width, in place of what stdout seems to be. 0: no terminal.
  std::optional<int> columns;
};

}  // namespace allstep::launcher
