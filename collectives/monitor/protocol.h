#pragma once

#include <chrono>
#include <vector>

#include "collectives/communicator.h"
#include "common/socket.h"
#include "common/wire.h"

// What each rank's Monitor and rank 0's Hub tell each other.
namespace allstep::detail::monitor {

using Clock = std::chrono::steady_clock;

enum class Kind : std::uint8_t {
  Hello,           ///< To the hub: the rank's ticket, and its Process.
  Welcome,         ///< From the hub: its Process.
  Heartbeat,       ///< To the hub, every tick.
  Call,            ///< To the hub: the rank's next collective.
  ExtendDeadline,  ///< To the hub: the seconds given to extend_timeout().
  Departure,       ///< Both ways.
  Status,          ///< From the hub, every tick: the LateRanks that are worth_reporting().
  Mismatch,        ///< From the hub: a sequence number, and runs of ranks that describe it alike.
  AllGone,         ///< From the hub: whether all left in good order, after the same collective.
  Awaited,         ///< To the hub: the ranks that a warning has named. From it: you are one.
};

/// How often the two sides speak. It grows with the job, which bounds rank 0's load.
inline Seconds tick(int size) { return Seconds(0.05) * (1 + size / 256); }

/// A side that has said nothing for this many ticks is stopped, cut off or gone.
inline constexpr int kSilentTicks = 10;

/// A rank that takes part in no collective after the first `ended`.
struct Departure {
  enum class Cause : std::uint8_t { Left, Died, Failed };

  std::string pack() const {
    return wire::pack(rank, cause, ended, culprit, culprit_cause, reason);
  }
  static Departure read(wire::Reader& in) {
    return {in.number<int>(),
            in.number<Cause>(),
            in.number<std::uint64_t>(),
            in.number<int>(),
            in.number<PeerError::Cause>(),
            in.text()};
  }

  int rank = 0;
  Cause cause = Cause::Left;
  std::uint64_t ended = 0;
  int culprit = 0;  ///< If it failed: the id of the rank that it gave up on, or its own.
  PeerError::Cause culprit_cause = PeerError::Cause::Failed;
  std::string reason;  ///< If it failed by itself.
};

/// A rank that has started fewer collectives than another, is silent, or has extended its deadline.
struct LateRank {
  std::string pack() const { return wire::pack(rank, started, silent, extended_for); }
  static LateRank read(wire::Reader& in) {
    return {in.number<int>(), in.number<std::uint64_t>(), in.number<std::uint8_t>() != 0,
            in.number<double>()};
  }

  int rank = 0;
  std::uint64_t started = 0;
  bool silent = false;
  double extended_for = 0;
};

/// How many ranks a warning names.
inline constexpr std::size_t kMostNamed = 16;

/// So that a status is short however many ranks are late: of the silent ones, and of those furthest
/// behind, one more than are named, and the two longest extensions. In rank order.
std::vector<LateRank> worth_reporting(std::vector<LateRank> late);

/// A dead rank's socket stays open if it has forked, as data loaders do. On one host this tells.
struct Process {
  static Process self();
  /// False if there is no telling from here.
  bool has_ended() const;

  std::string pack() const { return wire::pack(id, space); }
  static Process read(wire::Reader& in) { return {in.number<int>(), in.text()}; }

  int id = 0;
  std::string space;  ///< Where `id` means this process.
};

inline std::string message(Kind kind, std::string_view fields = {}) {
  std::string bytes = wire::pack(std::uint64_t{sizeof kind + fields.size()}, kind);
  bytes += fields;
  return bytes;
}

/// Calls `handle(kind, fields)` for each whole message that has come.
template <typename Handler>
void take_messages(net::Socket& socket, const Handler& handle) {
  std::string& inbox = socket.inbox();
  std::size_t unread = inbox.size();
  for (wire::Reader all(inbox); all.more();) {
    wire::Reader fields(all.view());
    if (!all.ok()) break;
    unread = all.rest().size();
    const auto kind = fields.number<Kind>();
    handle(kind, fields);
  }
  inbox.erase(0, inbox.size() - unread);
}

/// Adds a whole Call message. It is on every collective's path, so it allocates nothing of its own.
void append_call(std::string& messages, const Collective& collective);
std::uint64_t signature_of_call(std::string_view packed);
/// Its rank is left for the caller to fill in.
MismatchError::RankCall describe_call(std::string_view packed);

}  // namespace allstep::detail::monitor
