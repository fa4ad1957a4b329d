#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "collectives/communicator.h"
#include "collectives/shm/segment.h"
#include "collectives/shm/sockets.h"
#include "common/deadline.h"

namespace allstep::detail::shm {

inline constexpr std::size_t kCacheLine = 64;

/// What a rank tells the others in one round. With the round's number it fills one cache line, so
/// that a tiny collective costs a single transfer between cores.
struct RoundHeader {
  std::uint64_t signature = 0;
  std::uint64_t segment = 0;  ///< The allocation that holds the buffer; 0 for ordinary memory.
  std::uint64_t offset = 0;
  std::array<std::byte, 32> payload{};
};

/// On whose behalf, and how, a thread waits.
struct Waiter {
  const Collective& collective;
  bool may_spin;
  const std::function<void()>& check_abort;  ///< Called between next()'s naps; throws to give up.
};

/// The one synchronisation that all algorithms are built from.
///
/// In a round every rank publishes a header and a staging area, then waits until all have. Two of
/// each are used in turn. So what was published stays valid until the reader enters the next round,
/// and no round needs a closing barrier. Every word has one writer at a time.
class Rounds {
 public:
  /// Collective.
  Rounds(Sockets& sockets, const Communicator& owner, std::size_t staging_bytes);
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  ~Rounds();

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::size_t staging_bytes() const { return staging_bytes_; }

  /// Where to put what the next round will publish.
  std::byte* outbox() const { return staging(rank_, round_ + 1); }

  /// Publishes the first round of a collective.
  void open(RoundHeader header, const Collective& collective);
  /// Waits for the peers' first round, and checks that all ranks are in the same collective.
  /// Returns false after a nap if one is missing. The wait may then go on in any thread.
  bool await_opening(const Waiter& waiter);
  /// Any later round.
  void next(const Waiter& waiter);

  /// What a rank published in the latest round.
  const RoundHeader& header(int rank) const;
  std::byte* inbox(int rank) const { return staging(rank, round_); }

  /// Peers count their timeout for this rank from `extra` after now. Any thread may call it.
  void extend_deadline(Seconds extra);
  /// Tells peers that this rank gave up with `error`, so that they blame the right one.
  void blame(const PeerError& error);
  /// Whether a peer has warned of this rank since the last call. Any thread may call it.
  bool take_warning();

 private:
  struct RankState;

  RankState& state_of(int rank) const;
  std::byte* staging(int rank, std::uint32_t round) const;
  bool has_arrived(int rank) const;
  bool holds_lock(int rank) const;
  void publish(const RoundHeader& header);
  bool await_peers(const Waiter& waiter);
  bool spin_for(int peer) const;
  bool nap_for(int peer, const Collective& collective);
  void check_present(int peer, const Collective& collective) const;
  [[noreturn]] void report_mismatch(const Waiter& waiter);

  Members members_;
  int rank_;
  int size_;
  std::size_t staging_bytes_;
  const Communicator& owner_;
  FileDescriptor file_;
  Segment segment_;
  std::vector<bool> in_this_process_;  ///< Ranks may be threads.
  bool oversubscribed_ = false;
  std::uint32_t round_ = 0;
  /// The peer for which this round has slept last, or -1, and the deadline of that wait.
  int awaited_ = -1;
  std::optional<Deadline> deadline_;
};

}  // namespace allstep::detail::shm
