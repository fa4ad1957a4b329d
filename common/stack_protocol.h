#pragma once

#include <algorithm>
#include <csignal>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/status_channel.h"
#include "common/text.h"

// How a launcher gets its workers' stacks, and learns when to ask for them.
//
// A process connects to the socket that kStacksVariable names, and sends its rank and its pid. It
// answers each byte that it then receives with one text: a paragraph for each thread, made by
// stack_paragraph(), with the thread that matters most first.
namespace allstep::detail {

/// "RANK@name" of the launcher's socket for stacks.
inline constexpr const char* kStacksVariable = "ALLSTEP_STACKS";
/// With which a user asks for the stacks of all ranks.
inline constexpr int kStacksSignal = SIGUSR2;
inline constexpr std::size_t kLongestStacks = 24'000;

/// `frames` are lines, the innermost first.
inline std::string stack_paragraph(std::string_view title, const Words& frames) {
  return concat(title, '\n', join(frames, "\n"), "\n\n");
}

inline std::string no_stack(const std::string& reason) {
  return stack_paragraph("no stack", {reason});
}

/// Over the status channel: the ranks for which a worker has waited too long.
struct LateRanksReport {
  static constexpr std::size_t kMostRanks = 256;

  std::vector<int> ranks;
  bool timed_out = false;

  StatusReport as_report() const {
    const auto named = std::span(ranks).first(std::min(ranks.size(), kMostRanks));
    return {"late", {{"ranks", join(named)}, {"timed-out", concat(timed_out)}}};
  }

  static std::optional<LateRanksReport> in(const StatusReport& report) {
    if (report.event != "late" || !report.fields.contains("ranks")) return std::nullopt;
    const auto timed_out = report.fields.find("timed-out");
    LateRanksReport late{.timed_out = timed_out != report.fields.end() && timed_out->second == "1"};
    for (const std::string& word : split(report.fields.at("ranks"), ",")) {
      if (const auto rank = to_number<int>(word)) late.ranks.push_back(*rank);
    }
    if (late.ranks.empty()) return std::nullopt;
    return late;
  }
};

/// Over the status channel: a worker has made no progress for its timeout, or with 0 it has.
struct StallReport {
  int stalled_ms = 0;

  StatusReport as_report() const { return {"stall", {{"ms", concat(stalled_ms)}}}; }

  static std::optional<StallReport> in(const StatusReport& report) {
    if (report.event != "stall" || !report.fields.contains("ms")) return std::nullopt;
    return StallReport{std::max(to_number<int>(report.fields.at("ms")).value_or(0), 0)};
  }
};

}  // namespace allstep::detail
