#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "collectives/messages/schedule.h"

namespace allstep::detail::messages {

/// A send ends only when it is received, as a large one does in MPI.
class SimulatedTransport final : public Transport {
 public:
  SimulatedTransport(int rank, int size, std::deque<SimulatedTransport>& all)
      : members_(rank, size), all_(all) {}

  const Members& members() const override { return members_; }
  std::uint64_t posted() const override { return posted_; }
  void abandon(std::shared_ptr<void> /*memory*/) noexcept override {}

  void send(int peer, std::uint64_t tag, std::span<const std::byte> data) override {
    all_[peer].offered_[members_.rank()].push_back({tag, data, posted_});
    open_.insert(posted_++);
    ++messages;
    bytes += data.size();
  }

  void receive(int peer, std::uint64_t tag, std::span<std::byte> data,
               std::size_t* length) override {
    wanted_.push_back({peer, tag, data, length, posted_});
    open_.insert(posted_++);
  }

  bool has_finished(std::uint64_t count) override {
    for (; !wanted_.empty(); wanted_.pop_front()) {
      const Receive& next = wanted_.front();
      std::deque<Send>& offers = offered_[next.peer];
      if (offers.empty() || offers.front().tag != next.tag) break;
      const std::size_t length = offers.front().data.size();
      if (next.length != nullptr && length <= next.data.size()) {
        *next.length = length;
      } else if (length != next.data.size()) {
        throw Error("the lengths differ");
      }
      std::ranges::copy(offers.front().data, next.data.begin());
      all_[next.peer].open_.erase(offers.front().number);
      open_.erase(next.number);
      offers.pop_front();
    }
    return open_.empty() || *open_.begin() >= count;
  }

  std::size_t messages = 0;
  std::size_t bytes = 0;

 private:
  struct Send {
    std::uint64_t tag;
    std::span<const std::byte> data;
    std::uint64_t number;
  };
  struct Receive {
    int peer;
    std::uint64_t tag;
    std::span<std::byte> data;
    std::size_t* length;
    std::uint64_t number;
  };

  Members members_;
  std::deque<SimulatedTransport>& all_;
  std::uint64_t posted_ = 0;
  std::set<std::uint64_t> open_;
  std::map<int, std::deque<Send>> offered_;
  std::deque<Receive> wanted_;
};

/// The ranks of a job, all in one thread.
struct SimulatedNetwork {
  SimulatedNetwork(const std::vector<std::string>& hosts, std::size_t piece_bytes,
                   Compression compression) {
    const auto size = static_cast<int>(hosts.size());
    for (int rank = 0; rank < size; ++rank) {
      transports.emplace_back(rank, size, transports);
      schedules.emplace_back(links.emplace_back(transports.back(), hosts, compression),
                             piece_bytes);
    }
  }

  /// Runs a call on each rank, until none can go on. Returns how many ranks end.
  int run(const std::vector<Collective>& calls) {
    for (int rank = 0; rank < std::ssize(calls); ++rank) {
      transports[rank].messages = transports[rank].bytes = 0;
      schedules[rank].begin(calls[rank]);
    }
    std::set<int> ended;
    for (int idle_turns = 0; idle_turns < 2; ++idle_turns) {
      for (int rank = 0; rank < std::ssize(calls); ++rank) {
        if (ended.contains(rank)) continue;
        const Schedule::Progress progress = schedules[rank].advance();
        if (progress != Schedule::Progress::None) idle_turns = -1;
        if (progress == Schedule::Progress::Ended) ended.insert(rank);
      }
    }
    return static_cast<int>(ended.size());
  }

  std::deque<SimulatedTransport> transports;
  std::deque<Link> links;
  std::deque<Schedule> schedules;
};

}  // namespace allstep::detail::messages
