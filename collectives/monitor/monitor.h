#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>

#include "collectives/monitor/hub.h"
#include "collectives/store.h"
#include "common/deadline.h"
#include "common/host.h"
#include "common/status_channel.h"

namespace allstep::detail {

/// A side channel for backends whose library hangs, or returns wrong sums, when ranks disagree or
/// vanish. The backend tells it what it starts and ends, and asks it about whatever takes long.
///
/// A thread does the talking, so no call here waits for another rank unless it says so.
class Monitor {
 public:
  using Clock = monitor::Clock;

  /// Something that needs all ranks to have got as far as collective number `sequence`.
  struct Wait {
    Wait(std::uint64_t sequence, Seconds timeout, std::function<std::string()> describe)
        : sequence(sequence), deadline(timeout), describe(std::move(describe)) {}
    Wait(const Collective& collective, Seconds timeout)
        : Wait(collective.sequence, timeout, [&collective] { return collective.describe(); }) {}

    std::uint64_t sequence;
    Deadline deadline;
    std::function<std::string()> describe;
  };

  /// Collective. Its keys in the store start with `key`.
  Monitor(const Members& members, Store& store, const std::string& key);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  /// Each rank's host_identity().
  const std::vector<std::string>& hosts() const { return hosts_; }
  /// The addresses of this rank's host and of rank 0's that were seen to reach each other.
  const std::string& own_address() const { return own_address_; }
  const std::string& hub_address() const { return hub_address_; }

  void started(const Collective& collective);
  void ended(const Collective& collective) { ended_ = collective.sequence; }
  void extend_deadline(Seconds extra);

  /// Throws if the wait cannot end or is past its deadline. Warns once if it is slow.
  void check(Wait& wait);

  /// The last collective that can still end, as far as is known. check() throws for later ones.
  std::uint64_t last_possible();

  /// Throws if any calls so far are known to have differed, though they may have ended.
  void check_agreement();

  /// Throws for an error of the backend's library. It waits a moment to learn whether another rank
  /// is the cause, since the library does not say.
  [[noreturn]] void explain(const Wait& wait, const std::string& error);

  /// Tells the other ranks that this one has failed.
  void announce_failure(const std::exception_ptr& failure);

  /// Tells the other ranks that this one has gone, and waits up to `limit` for them to go too.
  /// True if they all have, after the same collectives.
  bool leave(Seconds limit);

 private:
  struct KnownDeparture {
    monitor::Departure departure;
    Clock::time_point learnt = Clock::now();

    /// A death counts only once it has been known for `grace`.
    bool counts(Seconds grace) const {
      return departure.cause != monitor::Departure::Cause::Died || Clock::now() - learnt >= grace;
    }
  };

  void connect(Store& store, const std::string& key);
  bool try_hub_at(const std::string& host, int port, const std::string& ticket, Seconds limit);
  void run();
  void handle_message(monitor::Kind kind, wire::Reader& fields);
  void depart(const monitor::Departure& departure);
  bool hub_is_silent() const;
  void throw_if_impossible(const Wait& wait, Seconds grace) const;
  std::vector<int> late_ranks(std::uint64_t sequence) const;

  StatusChannel launcher_;
  Members members_;
  int rank_;
  int size_;
  std::vector<std::string> hosts_{host_identity()};
  std::string own_address_;
  std::string hub_address_;
  std::atomic<std::uint64_t> ended_ = 0;
  std::optional<monitor::Hub> hub_;
  monitor::Process hub_process_;
  net::Socket socket_;
  net::Wakeup wakeup_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string outgoing_;
  bool departed_ = false;
  bool closing_ = false;
  bool connected_ = false;
  Clock::time_point heard_ = Clock::now();
  std::vector<monitor::LateRank> late_ranks_;
  Seconds extended_until_{0};
  std::vector<KnownDeparture> departures_;
  std::optional<std::uint64_t> mismatch_at_;
  std::vector<MismatchError::RankCall> mismatched_calls_;
  std::optional<bool> all_left_in_order_;
  std::jthread thread_;
};

}  // namespace allstep::detail
