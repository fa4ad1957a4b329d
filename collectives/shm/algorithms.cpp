#include "collectives/shm/algorithms.h"

#include <algorithm>
#include <cstring>

#include "collectives/reduce.h"
#include "common/prefetch.h"

namespace allstep::detail::shm {
namespace {

// Up to this many bytes from all peers together, a second round costs more than it saves.
constexpr std::size_t kSmallBytes = 1024;

std::byte* bytes_of(const Collective& collective) {
  return static_cast<std::byte*>(collective.buffer.data);
}

bool reduces(const Collective& collective) {
  return collective.operation == Operation::AllReduce ||
         collective.operation == Operation::ReduceScatter;
}

bool fits_in_header(const Collective& collective) {
  return collective.buffer.bytes() <= sizeof(RoundHeader::payload);
}

void claim(const std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kCacheLine) prefetch_to_write(data + at);
}

/// Empties a slot into `result` and refills it from `input`, while each piece is in the cache.
void turn_over(std::byte* slot, std::span<std::byte> result, std::span<const std::byte> input) {
  const std::size_t bytes = std::max(result.size(), input.size());
  claim(slot, std::min(kPrefetchBytes, bytes));
  for (std::size_t at = 0; at < bytes; at += kPrefetchBytes) {
    const auto piece = [](std::size_t from, std::size_t end) {
      return from < end ? std::min(kPrefetchBytes, end - from) : 0;
    };
    claim(slot + at + kPrefetchBytes, piece(at + kPrefetchBytes, bytes));
    if (at < result.size()) std::memcpy(&result[at], slot + at, piece(at, result.size()));
    if (at < input.size()) std::memcpy(slot + at, &input[at], piece(at, input.size()));
  }
}

}  // namespace

Algorithms::Range Algorithms::Range::chunk(std::size_t offset, std::size_t most) const {
  offset = std::min(offset, bytes);
  return {begin + offset, std::min(most, bytes - offset)};
}

Algorithms::Algorithms(Rounds& rounds)
    : rounds_(rounds), rank_(rounds.rank()), size_(rounds.size()), sources_(size_) {}

/// What a rank reduces in a reduction, and what it supplies in a copy.
Algorithms::Range Algorithms::part(const Collective& collective, int rank) const {
  const Range whole{0, collective.buffer.bytes()};
  if (collective.operation == Operation::Broadcast) {
    return rank == collective.root ? whole : Range{0, 0};
  }
  std::size_t each = whole.bytes / size_;
  if (collective.operation == Operation::AllReduce) {
    each = (whole.bytes + size_ * kCacheLine - 1) / (size_ * kCacheLine) * kCacheLine;
  }
  return whole.chunk(rank * each, each);
}

void Algorithms::reduce_bytes(const Collective& collective, std::size_t bytes) {
  const DataType type = collective.buffer.type;
  reduce(type, collective.op, sources_, targets_, bytes / size_of(type));
}

bool Algorithms::is_small(const Collective& collective) const {
  const std::size_t bytes = collective.buffer.bytes();
  return fits_in_header(collective) ||
         (bytes * (size_ - 1) <= kSmallBytes && bytes <= rounds_.staging_bytes());
}

void Algorithms::open(const Collective& collective, const SharedLocation& location) {
  if (collective.buffer.count == 0) return rounds_.open({}, collective);
  if (is_small(collective)) return open_small(collective);

  RoundHeader header{.segment = location.id};
  if (location.segment) header.offset = bytes_of(collective) - location.segment->part(rank_);
  if (location.segment && collective.operation == Operation::AllReduce) {
    // Peers nearly always use the same offset, so their first lines can travel during the round.
    const Range first = part(collective, rank_).chunk(0, 2 * kPrefetchBytes / (size_ - 1));
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_)
        claim(location.segment->part(peer) + header.offset + first.begin, first.bytes);
    }
  }
  rounds_.open(header, collective);
}

void Algorithms::finish(const Waiter& waiter, const SharedLocation& location) {
  const Collective& collective = waiter.collective;
  if (collective.buffer.count == 0) return;
  if (is_small(collective)) return finish_small(collective);
  bool all_shared = location.segment != nullptr;
  for (int peer = 0; peer < size_; ++peer) {
    all_shared = all_shared && rounds_.header(peer).segment == location.id;
  }
  if (all_shared) return run_in_place(waiter, *location.segment);
  return reduces(collective) ? reduce_staged(waiter) : copy_staged(waiter);
}

void Algorithms::open_small(const Collective& collective) {
  RoundHeader header;
  const Range given =
      reduces(collective) ? Range{0, collective.buffer.bytes()} : part(collective, rank_);
  std::byte* outbox = fits_in_header(collective) ? header.payload.data() : rounds_.outbox();
  std::memcpy(outbox + given.begin, bytes_of(collective) + given.begin, given.bytes);
  rounds_.open(header, collective);
}

void Algorithms::finish_small(const Collective& collective) {
  std::byte* data = bytes_of(collective);
  const Range whole{0, collective.buffer.bytes()};
  const bool tiny = fits_in_header(collective);
  const Range wanted =
      collective.operation == Operation::ReduceScatter ? part(collective, rank_) : whole;
  for (int peer = 0; peer < size_; ++peer) {
    const std::byte* theirs = tiny ? rounds_.header(peer).payload.data() : rounds_.inbox(peer);
    if (reduces(collective)) {
      sources_[peer] = (peer == rank_ ? data : theirs) + wanted.begin;
    } else if (peer != rank_) {
      const Range range = part(collective, peer);
      std::memcpy(data + range.begin, theirs + range.begin, range.bytes);
    }
  }
  if (reduces(collective)) {
    targets_.assign(1, data + wanted.begin);
    reduce_bytes(collective, wanted.bytes);
  }
}

void Algorithms::run_in_place(const Waiter& waiter, const Segment& segment) {
  const Collective& collective = waiter.collective;
  const Range mine = part(collective, rank_);
  targets_.clear();
  for (int peer = 0; peer < size_; ++peer) {
    std::byte* theirs = segment.part(peer) + rounds_.header(peer).offset;
    if (reduces(collective)) {
      sources_[peer] = theirs + mine.begin;
      if (peer == rank_ || collective.operation == Operation::AllReduce) {
        targets_.push_back(theirs + mine.begin);
      }
    } else if (peer != rank_) {
      const Range range = part(collective, peer);
      std::memcpy(bytes_of(collective) + range.begin, theirs + range.begin, range.bytes);
    }
  }
  if (reduces(collective)) reduce_bytes(collective, mine.bytes);
  rounds_.next(waiter);
}

void Algorithms::copy_staged(const Waiter& waiter) {
  const Collective& collective = waiter.collective;
  std::byte* data = bytes_of(collective);
  const std::size_t most = rounds_.staging_bytes();
  for (std::size_t done = 0; done < part(collective, collective.root).bytes; done += most) {
    const Range mine = part(collective, rank_).chunk(done, most);
    std::memcpy(rounds_.outbox(), data + mine.begin, mine.bytes);
    rounds_.next(waiter);
    if (!collective.filled.empty() && rank_ != collective.root) continue;
    for (int peer = 0; peer < size_; ++peer) {
      const Range theirs = part(collective, peer).chunk(done, most);
      if (peer != rank_) std::memcpy(data + theirs.begin, rounds_.inbox(peer), theirs.bytes);
    }
  }
}

// A staging area has a slot per rank. Slot p carries this rank's input to rank p's next chunk, and
// rank p writes the result over it, so that each line moves between cores twice, not four times.
// The result is there when the area's turn comes again, two rounds later.
void Algorithms::reduce_staged(const Waiter& waiter) {
  const Collective& collective = waiter.collective;
  std::byte* data = bytes_of(collective);
  const bool gathers = collective.operation == Operation::AllReduce;
  const std::size_t slot = rounds_.staging_bytes() / size_ / kCacheLine * kCacheLine;
  const std::size_t chunks = (part(collective, 0).bytes + slot - 1) / slot;
  const auto chunk_of = [&](int rank, std::size_t chunk) {
    const Range range = part(collective, rank).chunk(chunk * slot, slot);
    return std::span(data + range.begin, range.bytes);
  };
  for (std::size_t chunk = 0; chunk < chunks + (gathers ? 2 : 0); ++chunk) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      turn_over(rounds_.outbox() + peer * slot,
                gathers && chunk >= 2 ? chunk_of(peer, chunk - 2) : std::span<std::byte>(),
                chunk_of(peer, chunk));
    }
    if (chunk > chunks) return;
    rounds_.next(waiter);

    const std::span mine = chunk_of(rank_, chunk);
    targets_.clear();
    for (int peer = 0; peer < size_; ++peer) {
      std::byte* source = peer == rank_ ? mine.data() : rounds_.inbox(peer) + rank_ * slot;
      sources_[peer] = source;
      if (gathers || peer == rank_) targets_.push_back(source);
    }
    reduce_bytes(collective, mine.size());
  }
}

}  // namespace allstep::detail::shm
