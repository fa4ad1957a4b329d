#include "collectives/messages/relay.h"

#include <algorithm>
#include <bit>

#include "collectives/reduce.h"

namespace allstep::detail::messages {
namespace {

/// With fewer, relaying saves no messages.
constexpr int kLeastRanksToRelay = 4;
/// Routing moves each addend up to log N times, so a sum is relayed only if it is smaller.
constexpr std::size_t kLargestRelayedSumPart = std::size_t{2} << 10;
constexpr std::size_t kLargestRelayedPart = std::size_t{8} << 10;

bool sums(const Collective& collective) {
  return collective.operation == Operation::AllReduce ||
         collective.operation == Operation::ReduceScatter;
}

}  // namespace

Relay::Relay(Link& link, std::size_t piece_bytes)
    : link_(link),
      rank_(link.members().rank()),
      size_(link.members().size()),
      piece_bytes_(piece_bytes),
      doublings_(std::bit_width(static_cast<unsigned>(size_ - 1))),
      sources_(size_) {}

std::size_t Relay::part_bytes_of(const Collective& collective) const {
  return (collective.buffer.count + size_ - 1) / size_ * size_of(collective.buffer.type);
}

bool Relay::suits(const Collective& collective) const {
  if (!collective.filled.empty()) return true;
  const std::size_t largest = sums(collective) ? kLargestRelayedSumPart : kLargestRelayedPart;
  return size_ >= kLeastRanksToRelay && part_bytes_of(collective) <= largest &&
         collective.buffer.bytes() / 2 <= piece_bytes_;
}

Relay::Plan Relay::begin(const Collective& collective, Envelope envelope) {
  collective_ = &collective;
  buffer_ = {static_cast<std::byte*>(collective.buffer.data), collective.buffer.bytes()};
  envelope_ = envelope;
  part_bytes_ = part_bytes_of(collective);
  if (!collective.filled.empty()) {
    return {.steps = (part_bytes_ + piece_bytes_ - 1) / piece_bytes_ * doublings_};
  }
  routing_steps_ = collective.operation == Operation::AllGather ? 0 : doublings_;
  // Routing needs the slots, and at most half as much again for each of its two messages.
  return {routing_steps_ + (collective.operation == Operation::ReduceScatter ? 0 : doublings_),
          (routing_steps_ > 0 ? 2 : 1) * size_ * part_bytes_};
}

void Relay::post(std::size_t step, std::byte* scratch) {
  const int distance = 1 << (step % doublings_);
  if (collective_->filled.empty()) {
    return step < routing_steps_ ? post_routing(distance, scratch)
                                 : post_gathering(distance, scratch);
  }
  if (distance == 1) post_to_root(step / doublings_);
  // A barrier, so that no rank runs ahead of the root, or ends a call that the others did not make.
  link_.receive(wrapped(rank_ - distance), envelope_, {});
  link_.send(wrapped(rank_ + distance), envelope_, {});
}

void Relay::finish(std::size_t step, std::byte* scratch) {
  if (!collective_->filled.empty()) return;
  if (step < routing_steps_) return finish_routing(1 << step, scratch);
  if (step + 1 < routing_steps_ + doublings_) return;
  if (collective_->operation == Operation::Broadcast && rank_ == collective_->root) return;
  const std::size_t before_own = part(rank_).data() - buffer_.data();
  std::rotate_copy(scratch, scratch + (buffer_.size() - before_own), scratch + buffer_.size(),
                   buffer_.begin());
}

// Slot s starts with what is for the rank at distance s. It moves on by each bit of s in turn, and
// stays slot s, so it ends with what is from the rank at distance -s.
template <typename Visit>
void Relay::for_each_passed(int holder, int distance, const Visit& visit) const {
  const bool all_give = sums(*collective_);
  for (int slot = distance; slot < size_; slot = (slot + 1) | distance) {
    const int source = wrapped(holder - (slot & (distance - 1)));
    if (all_give || source == collective_->root) visit(slot, part(wrapped(source + slot)).size());
  }
}

void Relay::post_routing(int distance, std::byte* slots) {
  if (distance == 1 && (sums(*collective_) || rank_ == collective_->root)) {
    for (int slot = 0; slot < size_; ++slot) {
      std::ranges::copy(part(wrapped(rank_ + slot)), slots + slot * part_bytes_);
    }
  }
  std::byte* const incoming = slots + size_ * part_bytes_;
  std::byte* outgoing = incoming;
  for_each_passed(wrapped(rank_ - distance), distance,
                  [&](int /*slot*/, std::size_t bytes) { outgoing += bytes; });
  std::byte* end = outgoing;
  for_each_passed(rank_, distance, [&](int slot, std::size_t bytes) {
    end = std::copy_n(slots + slot * part_bytes_, bytes, end);
  });
  link_.receive(wrapped(rank_ - distance), envelope_, {incoming, outgoing});
  link_.send(wrapped(rank_ + distance), envelope_, {outgoing, end});
}

void Relay::finish_routing(int distance, std::byte* slots) {
  const std::byte* incoming = slots + size_ * part_bytes_;
  for_each_passed(wrapped(rank_ - distance), distance, [&](int slot, std::size_t bytes) {
    std::copy_n(incoming, bytes, slots + slot * part_bytes_);
    incoming += bytes;
  });
  const std::span own = part(rank_);
  if (2 * distance < size_ || own.empty()) return;
  for (int source = 0; source < size_; ++source) {
    sources_[source] = slots + wrapped(rank_ - source) * part_bytes_;
  }
  std::byte* const target = own.data();
  const DataType type = collective_->buffer.type;
  if (sums(*collective_)) {
    reduce(type, collective_->op, sources_, {&target, 1}, own.size() / size_of(type));
  } else if (rank_ != collective_->root) {
    std::copy_n(sources_[collective_->root], own.size(), target);
  }
}

// A rank holds the parts from its own on, end to end, and each step doubles them.
void Relay::post_gathering(int distance, std::byte* parts) {
  if (distance == 1) std::ranges::copy(part(rank_), parts);
  const int count = std::min(distance, size_ - distance);
  const int ahead = wrapped(rank_ + distance);
  link_.receive(ahead, envelope_,
                {parts + bytes_of_parts(rank_, distance), bytes_of_parts(ahead, count)});
  link_.send(wrapped(rank_ - distance), envelope_, {parts, bytes_of_parts(rank_, count)});
}

void Relay::post_to_root(std::size_t piece) {
  const int root = collective_->root;
  for (int source = 0; source < size_; ++source) {
    const std::size_t filled = collective_->filled[source];
    const std::size_t begin = piece * piece_bytes_;
    if (source == root || begin >= filled) continue;
    const std::span bytes = part(source).subspan(begin, std::min(piece_bytes_, filled - begin));
    if (rank_ == root) link_.receive(source, envelope_, bytes);
    if (rank_ == source) link_.send(root, envelope_, bytes);
  }
}

std::span<std::byte> Relay::part(int owner) const {
  const std::size_t begin = std::min(owner * part_bytes_, buffer_.size());
  return buffer_.subspan(begin, std::min(part_bytes_, buffer_.size() - begin));
}

std::size_t Relay::bytes_of_parts(int first, int count) const {
  const auto before = [&](int owner) { return std::min(owner * part_bytes_, buffer_.size()); };
  return before(first + count) - before(first) + before(std::max(first + count - size_, 0));
}

}  // namespace allstep::detail::messages
