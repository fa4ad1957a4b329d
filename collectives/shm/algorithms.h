#pragma once

#include <vector>

#include "collectives/shm/rounds.h"

namespace allstep::detail::shm {

/// The allocation that a buffer lies in, if any.
struct SharedLocation {
  std::uint64_t id = 0;
  std::shared_ptr<Segment> segment;
};

/// Runs collectives, one at a time, in one of three ways:
///
/// - A small buffer is published whole, and each rank works out the result: one round.
/// - Buffers in the same allocation are read and written where they are: two rounds.
/// - Others pass through the staging areas, a chunk a round.
///
/// Reductions always run in rank order, so all three give the same bits.
class Algorithms {
 public:
  explicit Algorithms(Rounds& rounds);

  /// Publishes the first round, and waits for nobody.
  void open(const Collective& collective, const SharedLocation& location);
  /// Does the rest, once all ranks have opened the collective.
  void finish(const Waiter& waiter, const SharedLocation& location);

 private:
  /// A range of bytes in a buffer.
  struct Range {
    std::size_t begin;
    std::size_t bytes;

    Range chunk(std::size_t offset, std::size_t most) const;
  };

  Range part(const Collective& collective, int rank) const;
  void reduce_bytes(const Collective& collective, std::size_t bytes);

  bool is_small(const Collective& collective) const;
  void open_small(const Collective& collective);
  void finish_small(const Collective& collective);
  void run_in_place(const Waiter& waiter, const Segment& segment);
  void copy_staged(const Waiter& waiter);
  void reduce_staged(const Waiter& waiter);

  Rounds& rounds_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace allstep::detail::shm
