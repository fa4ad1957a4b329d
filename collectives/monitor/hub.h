#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "collectives/monitor/protocol.h"
#include "common/guest_list.h"

namespace allstep::detail::monitor {

/// A thread of rank 0 that hears from every rank, compares their calls, and tells all what it sees.
class Hub {
 public:
  /// Admits only those who have a GuestList's ticket for `key`. An empty `host` is every interface.
  Hub(const std::string& host, int size, std::string key);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub();

  int port() const { return port_; }

 private:
  struct Rank {
    bool joined = false;
    Process process;
    std::uint64_t started = 0;
    Clock::time_point heard = Clock::now();
    Seconds extended_until{0};
    std::optional<Departure> departure;
  };

  /// What the ranks have called under one sequence number.
  struct Row {
    std::vector<std::string> calls;
    std::uint64_t signature = 0;
    int count = 0;
    bool differs = false;
  };

  void run();
  void read_from(net::Server::Client& client);
  void admit(net::Server::Client& client, wire::Reader& hello);
  void tell_awaited(wire::Reader& ranks);
  void record(int rank, std::string_view call);
  void record_departure(const Departure& departure);
  void report_mismatch(bool at_once);
  void report_status();
  void send_to_all(Kind kind, std::string_view fields);

  int size_;
  GuestList guests_;
  std::vector<Rank> ranks_;
  std::deque<Row> rows_;  ///< Those after the first `agreed_`.
  std::uint64_t agreed_ = 0;
  std::optional<Clock::time_point> differing_since_;
  bool mismatch_reported_ = false;
  std::optional<std::uint64_t> earliest_departure_;

  net::Server server_;
  int port_;
  net::Wakeup wakeup_;
  std::atomic<bool> closing_ = false;
  std::jthread thread_;
};

}  // namespace allstep::detail::monitor
