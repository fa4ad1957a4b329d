#pragma once

#include <span>

#include "collectives/mpi/library.h"

namespace allstep::detail::mpi {

/// Runs one collective at a time as steps of point-to-point messages, and never blocks.
///
/// MPI's own collectives can be neither timed out nor abandoned, lack half types, and sum in an
/// order of their choice. These sum in rank order, to the same bits as shared memory.
///
/// Messages are tagged with the collective's signature, and every rank hears from every other, if
/// only at second hand. So calls that differ never meet, and none of them ends.
class Schedule {
 public:
  Schedule(Channel& channel, std::size_t piece_bytes);

  /// `collective` must stay until it has ended or is abandoned.
  void begin(const Collective& collective);

  enum class Progress : std::uint8_t { None, Some, Ended };
  Progress advance();

  void abandon();

 private:
  void gather_whole(std::size_t step);
  void exchange_pieces(std::size_t step);
  void scatter(std::size_t index);
  void gather(std::size_t index);
  /// Scratch memory as long as `piece` and aligned as it is, which makes copies and sums faster.
  std::byte* slot_like(std::span<std::byte> piece, int index);
  void reduce_into(std::span<std::byte> target);
  /// Piece number `index` of the part that `rank` is in charge of. It may be empty.
  std::span<std::byte> piece(int rank, std::size_t index) const;
  int peer_at(int distance) const { return (rank_ + distance + size_) % size_; }

  Channel& channel_;
  int rank_;
  int size_;
  std::size_t piece_bytes_;
  std::shared_ptr<std::byte> scratch_;
  std::size_t scratch_bytes_ = 0;
  std::vector<const std::byte*> sources_;

  const Collective* collective_ = nullptr;
  std::span<std::byte> buffer_;
  int tag_ = 0;
  bool whole_ = false;
  std::size_t part_bytes_ = 0;
  std::size_t step_ = 0;
  std::size_t last_step_ = 0;
};

}  // namespace allstep::detail::mpi
