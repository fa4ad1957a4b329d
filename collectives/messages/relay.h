#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "collectives/messages/link.h"

namespace allstep::detail::messages {

/// Collectives in which a rank talks to log N peers, who pass on what is for the others. That moves
/// more bytes than sending each peer its own, so it is for small parts.
///
/// First each rank's addends, or the root's data, are routed to the owner of their part, who sums
/// in rank order. Then the parts are gathered. Both are Bruck's algorithms, for any number of
/// ranks.
///
/// A gather() of any size is here too. Its pieces go straight to the root.
class Relay {
 public:
  Relay(Link& link, std::size_t piece_bytes);

  bool suits(const Collective& collective) const;

  struct Plan {
    std::size_t steps = 0;
    std::size_t scratch_bytes = 0;
  };
  Plan begin(const Collective& collective, Envelope envelope);
  void post(std::size_t step, std::byte* scratch);
  /// Once the step's messages have ended.
  void finish(std::size_t step, std::byte* scratch);

 private:
  void post_routing(int distance, std::byte* slots);
  void finish_routing(int distance, std::byte* slots);
  void post_gathering(int distance, std::byte* parts);
  void post_to_root(std::size_t piece);

  /// Calls `visit(slot, bytes)` for what `holder` passes on to the rank at `distance`.
  template <typename Visit>
  void for_each_passed(int holder, int distance, const Visit& visit) const;
  std::size_t part_bytes_of(const Collective& collective) const;
  /// The last ones may be short or empty.
  std::span<std::byte> part(int owner) const;
  std::size_t bytes_of_parts(int first, int count) const;
  int wrapped(int rank) const { return (rank + size_) % size_; }

  Link& link_;
  int rank_;
  int size_;
  std::size_t piece_bytes_;
  std::size_t doublings_;  ///< The steps until a rank has heard from all.

  const Collective* collective_ = nullptr;
  std::span<std::byte> buffer_;
  Envelope envelope_;
  std::size_t part_bytes_ = 0;
  std::size_t routing_steps_ = 0;
  std::vector<const std::byte*> sources_;
};

}  // namespace allstep::detail::messages
