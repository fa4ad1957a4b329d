#include "collectives/mpi/schedule.h"

#include <algorithm>
#include <bit>

#include "collectives/mpi/memory.h"
#include "collectives/reduce.h"

namespace allstep::detail::mpi {
namespace {

/// Up to this many bytes from all peers together, latency counts for more than volume.
constexpr std::size_t kGatherWhole = std::size_t{16} << 10;
constexpr std::size_t kWidestType = 8;
constexpr std::size_t kCacheLine = 64;

std::size_t divide_up(std::size_t number, std::size_t by) { return (number + by - 1) / by; }

}  // namespace

Schedule::Schedule(Channel& channel, std::size_t piece_bytes)
    : channel_(channel),
      rank_(channel.rank()),
      size_(channel.size()),
      piece_bytes_(std::clamp(piece_bytes, kWidestType, std::size_t{1} << 30) / kWidestType *
                   kWidestType),
      sources_(size_) {}

void Schedule::begin(const Collective& collective) {
  const Buffer& buffer = collective.buffer;
  const Operation operation = collective.operation;
  collective_ = &collective;
  buffer_ = {static_cast<std::byte*>(buffer.data), buffer.bytes()};
  tag_ = static_cast<int>(collective.signature() % channel_.largest_tag());
  part_bytes_ = divide_up(buffer.count, size_) * size_of(buffer.type);
  whole_ =
      buffer_.empty() || (operation == Operation::AllReduce &&
                          buffer_.size() * (size_ - 1) <= std::min(kGatherWhole, piece_bytes_));
  step_ = 0;
  last_step_ = whole_ ? std::bit_width(unsigned(size_ - 1)) : divide_up(part_bytes_, piece_bytes_);
  const bool reduces = operation == Operation::AllReduce || operation == Operation::ReduceScatter;
  const std::size_t slot =
      whole_ ? buffer_.size() : std::min(part_bytes_, piece_bytes_) + 2 * kCacheLine;
  if (reduces && size_ > 1 && scratch_bytes_ < slot * size_) {
    scratch_ = message_memory(slot * size_);
    scratch_bytes_ = slot * size_;
  }
}

Schedule::Progress Schedule::advance() {
  if (channel_.pending_peer() >= 0) return Progress::None;
  if (step_ > last_step_ || size_ == 1) {
    collective_ = nullptr;
    return Progress::Ended;
  }
  whole_ ? gather_whole(step_++) : exchange_pieces(step_++);
  return Progress::Some;
}

void Schedule::abandon() {
  channel_.abandon(std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
      scratch_, collective_ != nullptr ? collective_->buffer.owner : nullptr));
  collective_ = nullptr;
}

// Bruck's all-gather: slot i of the scratch memory gets the buffer of the rank at distance i, and
// each step doubles the slots that are filled.
void Schedule::gather_whole(std::size_t step) {
  const std::size_t bytes = buffer_.size();
  if (step == 0) std::ranges::copy(buffer_, scratch_.get());
  if (step < last_step_) {
    const int filled = 1 << step;
    const std::size_t moved = std::min(filled, size_ - filled) * bytes;
    channel_.receive(peer_at(filled), tag_, scratch_.get() + filled * bytes, moved);
    channel_.send(peer_at(-filled), tag_, scratch_.get(), moved);
  } else if (bytes > 0) {
    for (int slot = 0; slot < size_; ++slot)
      sources_[peer_at(slot)] = scratch_.get() + slot * bytes;
    reduce_into(buffer_);
  }
}

// Each rank is in charge of one part. While a piece of it comes in, the one before goes out.
void Schedule::exchange_pieces(std::size_t step) {
  const Operation operation = collective_->operation;
  if (step > 0) {
    const bool reduces = operation == Operation::AllReduce || operation == Operation::ReduceScatter;
    if (reduces) reduce_into(piece(rank_, step - 1));
    if (operation != Operation::ReduceScatter) gather(step - 1);
  }
  if (step < last_step_ && operation != Operation::AllGather) scatter(step);
}

void Schedule::scatter(std::size_t index) {
  const bool broadcasts = collective_->operation == Operation::Broadcast;
  const std::span own = piece(rank_, index);
  sources_[rank_] = own.data();
  for (int distance = 1; distance < size_; ++distance) {
    const int peer = peer_at(-distance);
    if (broadcasts && peer != collective_->root) continue;
    std::byte* target = broadcasts ? own.data() : slot_like(own, distance - 1);
    sources_[peer] = target;
    channel_.receive(peer, tag_, target, own.size());
  }
  if (broadcasts && rank_ != collective_->root) return;
  for (int distance = 1; distance < size_; ++distance) {
    const std::span theirs = piece(peer_at(distance), index);
    channel_.send(peer_at(distance), tag_, theirs.data(), theirs.size());
  }
}

void Schedule::gather(std::size_t index) {
  // The root of a broadcast has the data, and only needs to hear that its peers take part.
  const int root = collective_->operation == Operation::Broadcast ? collective_->root : -1;
  for (int distance = 1; distance < size_; ++distance) {
    const std::span theirs = piece(peer_at(-distance), index);
    channel_.receive(peer_at(-distance), tag_, theirs.data(), rank_ == root ? 0 : theirs.size());
  }
  const std::span own = piece(rank_, index);
  for (int distance = 1; distance < size_; ++distance) {
    channel_.send(peer_at(distance), tag_, own.data(), peer_at(distance) == root ? 0 : own.size());
  }
}

std::byte* Schedule::slot_like(std::span<std::byte> piece, int index) {
  std::byte* slot = scratch_.get() + index * (piece.size() + kCacheLine);
  const auto address = [](const std::byte* at) { return reinterpret_cast<std::uintptr_t>(at); };
  return slot + (address(piece.data()) - address(slot)) % kCacheLine;
}

void Schedule::reduce_into(std::span<std::byte> target) {
  const DataType type = collective_->buffer.type;
  std::byte* const data = target.data();
  reduce(type, collective_->op, sources_, {&data, 1}, target.size() / size_of(type));
}

std::span<std::byte> Schedule::piece(int rank, std::size_t index) const {
  const std::size_t part_end = std::min((rank + 1) * part_bytes_, buffer_.size());
  const std::size_t begin = std::min(rank * part_bytes_ + index * piece_bytes_, part_end);
  return buffer_.subspan(begin, std::min(piece_bytes_, part_end - begin));
}

}  // namespace allstep::detail::mpi
