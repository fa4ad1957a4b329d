#pragma once

// What a worker's exit code tells its launcher, and the launcher's tells the user.
namespace allstep::detail {

inline constexpr int kFailedCode = 1;
/// Bad usage, config or data. Starting again would not help.
inline constexpr int kUsageCode = 2;
/// Fewer than --min-ranks were left, and they saved and stopped: EX_UNAVAILABLE.
inline constexpr int kTooFewRanksCode = 69;
/// The workers saved and stopped on a signal: EX_TEMPFAIL.
inline constexpr int kSavedCode = 75;
/// As in a shell.
inline constexpr int kCannotExecuteCode = 126;
inline constexpr int kNotFoundCode = 127;
constexpr int signal_code(int signal) { return 128 + signal; }

}  // namespace allstep::detail
