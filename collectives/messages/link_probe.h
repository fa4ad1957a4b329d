#pragma once

#include "collectives/messages/schedule.h"
#include "common/deadline.h"

namespace allstep::detail::messages {

/// Measures the slowest link between the hosts, ahead of a collective, and tells the Link. Like a
/// Schedule it never blocks.
///
/// The hosts form a ring. Each rank sends a block to the next host and times the answer, so a rank
/// that polls late can make a link look slower, but never faster. The best of a few rounds counts.
/// A collective's own messages would not do: they cannot tell a slow link from a late peer.
class LinkProbe {
 public:
  /// `schedule` must be idle.
  LinkProbe(Transport& transport, Link& link, Schedule schedule);

  /// Whether to measure ahead of this collective. It must be asked about each, in their order, and
  /// then answers alike on all ranks. One thread may do so while another uses the rest.
  bool is_due_before(const Collective& collective);

  void begin(const Collective& collective);
  bool is_running() const { return phase_ != Phase::Idle; }
  /// Never Ended, since the collective is still to come.
  Schedule::Progress advance();
  /// Returns the memory that its messages may still use.
  std::array<std::shared_ptr<void>, 2> abandon();

 private:
  enum class Phase : std::uint8_t { Idle, Meeting, Sending, Answering, Agreeing };

  void post_blocks();
  void post_answers();
  void end_round();

  Transport& transport_;
  Link& link_;
  Schedule schedule_;
  int target_ = 0;
  std::vector<int> sources_;
  std::size_t block_bytes_ = 0;  ///< Of this rank. The ranks of a host share their link.

  int times_due_ = 0;
  std::uint64_t bytes_since_due_ = 0;

  Phase phase_ = Phase::Idle;
  std::uint64_t tag_ = 0;
  std::shared_ptr<std::byte> blocks_;
  int round_ = 0;
  Stopwatch round_time_;
  double best_rate_ = 0;
  double last_rate_ = 0;  ///< The outcome of the measurement before this one.
  Collective agreement_;  ///< Takes the least of the ranks' rates.
};

}  // namespace allstep::detail::messages
