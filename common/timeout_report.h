#pragma once

#include <optional>

#include "common/seconds.h"
#include "common/status_channel.h"
#include "common/text.h"

// A program may choose its own timeout. Its launcher must know it, to be as patient with a frozen
// rank as that rank's peers are.
namespace allstep::detail {

inline void report_timeout(Seconds timeout) {
  StatusChannel().send({"timeout", {{"seconds", std::to_string(timeout.count())}}});
}

inline std::optional<Seconds> reported_timeout(const StatusReport& report) {
  if (report.event != "timeout" || !report.fields.contains("seconds")) return std::nullopt;
  const auto seconds = to_number<double>(report.fields.at("seconds"));
  if (!seconds || !(*seconds > 0 && *seconds < 1e9)) return std::nullopt;
  return Seconds(*seconds);
}

}  // namespace allstep::detail
