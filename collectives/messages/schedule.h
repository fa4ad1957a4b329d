#pragma once

#include <array>
#include <deque>
#include <span>

#include "collectives/messages/link.h"
#include "collectives/messages/relay.h"

namespace allstep::detail::messages {

/// Runs one collective at a time as steps of point-to-point messages, and never blocks.
///
/// MPI's own collectives can be neither timed out nor abandoned, lack half types, and sum in an
/// order of their choice. These sum in rank order within a host, and then in the order of the
/// hosts.
///
/// Messages are tagged with the collective's signature, and every rank hears from every other, if
/// only at second hand. So calls that differ never meet, and none of them ends.
class Schedule {
 public:
  Schedule(Link& link, std::size_t piece_bytes);

  /// `collective` must stay until it has ended or is abandoned.
  void begin(const Collective& collective);

  enum class Progress : std::uint8_t { None, Some, Ended };
  Progress advance();

  /// Whether a large collective between hosts has posted its last message, and shares no memory
  /// with `next`. Another Schedule may then begin that one, or else the link would stand idle.
  bool makes_way_for(const Collective& next) const;
  /// Posts the first steps, which wait for nothing.
  void post_ahead();

  /// Forgets the collective. Returns the memory that its messages may still use.
  std::array<std::shared_ptr<void>, 2> abandon();

 private:
  /// Each rank owns a part of a large buffer, and each host has one proxy for each part. A piece of
  /// a part goes through these, so that it crosses between two hosts once in each direction.
  ///
  /// On a slow link between two hosts, an all-reduce takes ProxyToProxy in place of the two stages
  /// before it: the hosts swap their addends, and both add them. That is as many bytes, but addends
  /// compress better than sums, whose low bits are filled. From three hosts on it would be more.
  enum class Stage : std::uint8_t {
    RanksToProxy,
    ProxiesToOwner,
    OwnerToProxies,
    ProxyToProxy,
    ProxyToRanks
  };

  struct Sum {
    std::span<std::byte> target;
    std::vector<const std::byte*> sources;
  };
  struct Step {
    std::uint64_t posted = 0;  ///< The link's count after its last message.
    std::vector<Sum> sums;     ///< Of what it receives.
  };

  void gather_whole(std::size_t step);
  void plan_stages();
  void post(Stage stage, std::size_t index);
  /// Takes `piece` from all of `ranks` to the one rank `target`.
  void converge(std::span<const int> ranks, int target, std::span<std::byte> piece);
  /// Takes `piece` from `source` to all of `ranks`.
  void spread(int source, std::span<const int> ranks, std::span<std::byte> piece);
  /// Gives both hosts' proxies of `owner` the sum of their copies of `piece`.
  void swap_addends(int owner, std::span<std::byte> piece);
  /// In a broadcast: whether a rank is the root, or stands for its host before `other`.
  bool speaks_for_root(int rank, int other) const;

  /// Piece number `index` of the part that `owner` is in charge of. It may be empty.
  std::span<std::byte> piece(int owner, std::size_t index) const;
  /// Scratch memory as long as `piece` and aligned as it is, which makes copies and sums faster.
  std::span<std::byte> next_slot_like(std::span<std::byte> piece);
  void reserve_scratch(std::size_t bytes);
  void add_up(const Sum& sum) const;
  int peer_at(int distance) const { return (rank_ + distance + size_) % size_; }

  Link& link_;
  const Hosts& hosts_;
  int rank_;
  int size_;
  std::size_t piece_bytes_;
  Relay relay_;
  std::vector<int> own_proxies_;  ///< By host.
  std::vector<int> proxied_;      ///< The owners on other hosts whose proxy this rank is.
  std::shared_ptr<std::byte> scratch_;
  std::size_t scratch_bytes_ = 0;

  const Collective* collective_ = nullptr;
  std::span<std::byte> buffer_;
  Envelope envelope_;
  bool whole_ = false;
  bool relayed_ = false;
  std::vector<Stage> stages_;
  std::size_t part_bytes_ = 0;
  std::size_t pieces_ = 0;
  std::size_t window_ = 1;  ///< Steps in flight. A piece's next stage comes so many steps later.
  std::size_t slot_bytes_ = 0;
  std::size_t slots_per_step_ = 0;
  std::size_t next_slot_ = 0;
  std::size_t step_ = 0;
  std::size_t steps_ = 0;
  std::deque<Step> in_flight_;
};

}  // namespace allstep::detail::messages
