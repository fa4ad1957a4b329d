#include "collectives/messages/schedule.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <utility>

#include "collectives/messages/memory.h"
#include "collectives/reduce.h"

namespace allstep::detail::messages {
namespace {

/// Up to this many bytes from all peers together, latency counts for more than volume.
constexpr std::size_t kGatherWhole = std::size_t{16} << 10;
/// Open MPI begins a longer message with a handshake. Within a host two short ones are faster than
/// that. Between hosts it queues behind the data, and the link stands idle until both have polled.
constexpr std::size_t kEagerWithinHost = 4000;
constexpr std::size_t kEagerBetweenHosts = 65000;
/// Enough to keep a link busy between two calls.
constexpr std::size_t kWindowBetweenHosts = 4;
constexpr std::size_t kWidestType = 8;
constexpr std::size_t kCacheLine = 64;

std::size_t divide_up(std::size_t number, std::size_t by) { return (number + by - 1) / by; }

}  // namespace

Schedule::Schedule(Transport& transport, const std::vector<std::string>& hosts,
                   std::size_t piece_bytes)
    : transport_(transport),
      rank_(transport.members().rank()),
      size_(transport.members().size()),
      piece_bytes_(std::clamp(piece_bytes, kWidestType, std::size_t{1} << 30) / kWidestType *
                   kWidestType),
      relay_(transport, piece_bytes_) {
  std::map<std::string, int> numbers;
  for (int rank = 0; rank < size_; ++rank) {
    const auto [host, is_new] = numbers.try_emplace(hosts.at(rank), numbers.size());
    if (is_new) ranks_on_.emplace_back();
    host_of_.push_back(host->second);
    ranks_on_[host->second].push_back(rank);
  }
  for (int host = 0; host < std::ssize(ranks_on_); ++host) {
    own_proxies_.push_back(proxy(host, rank_));
  }
  for (int owner = 0; owner < size_; ++owner) {
    if (owner != rank_ && proxy(host_of_[rank_], owner) == rank_) proxied_.push_back(owner);
  }
}

void Schedule::begin(const Collective& collective) {
  const Buffer& buffer = collective.buffer;
  collective_ = &collective;
  buffer_ = {static_cast<std::byte*>(buffer.data), buffer.bytes()};
  tag_ = collective.signature();
  step_ = 0;
  window_ = 1;
  whole_ =
      buffer_.empty() || (collective.operation == Operation::AllReduce &&
                          buffer_.size() * (size_ - 1) <= std::min(kGatherWhole, piece_bytes_));
  relayed_ = !whole_ && relay_.suits(collective);
  if (size_ == 1) {
    steps_ = 0;
  } else if (whole_) {
    steps_ = std::bit_width(unsigned(size_ - 1));
    reserve_scratch(buffer_.size() * size_);
  } else if (relayed_) {
    const Relay::Plan plan = relay_.begin(collective, tag_);
    steps_ = plan.steps;
    reserve_scratch(plan.scratch_bytes);
  } else {
    plan_stages();
  }
}

void Schedule::plan_stages() {
  const Operation operation = collective_->operation;
  const bool within_hosts = std::ssize(ranks_on_) < size_;
  const bool between_hosts = ranks_on_.size() > 1;
  stages_.clear();
  if (operation != Operation::AllGather) {
    if (within_hosts) stages_.push_back(Stage::RanksToProxy);
    if (between_hosts) stages_.push_back(Stage::ProxiesToOwner);
  }
  if (operation != Operation::ReduceScatter) {
    if (between_hosts) stages_.push_back(Stage::OwnerToProxies);
    if (within_hosts) stages_.push_back(Stage::ProxyToRanks);
  }
  part_bytes_ = divide_up(collective_->buffer.count, size_) * size_of(collective_->buffer.type);
  pieces_ = divide_up(part_bytes_, piece_bytes_);
  window_ = between_hosts ? std::min(kWindowBetweenHosts, pieces_) : 1;
  steps_ = pieces_ + (stages_.size() - 1) * window_;
  if (operation != Operation::AllReduce && operation != Operation::ReduceScatter) return;
  slot_bytes_ = std::min(part_bytes_, piece_bytes_) + kCacheLine;
  slots_per_step_ =
      (proxied_.size() + 1) * (ranks_on_[host_of_[rank_]].size() - 1) + ranks_on_.size() - 1;
  reserve_scratch(window_ * slots_per_step_ * slot_bytes_);
}

Schedule::Progress Schedule::advance() {
  if (in_flight_.size() == window_ || (step_ == steps_ && !in_flight_.empty())) {
    if (!transport_.has_finished(in_flight_.front().posted)) return Progress::None;
    for (const Sum& sum : in_flight_.front().sums) add_up(sum);
    if (relayed_) relay_.finish(step_ - 1, scratch_.get());
    in_flight_.pop_front();
  }
  if (step_ == steps_) {
    if (!in_flight_.empty()) return Progress::Some;
    collective_ = nullptr;
    return Progress::Ended;
  }
  in_flight_.emplace_back();
  if (whole_) {
    gather_whole(step_);
  } else if (relayed_) {
    relay_.post(step_, scratch_.get());
  } else {
    next_slot_ = step_ % window_ * slots_per_step_;
    // The oldest piece goes first, so that the collective's end is not held up by its middle.
    for (std::size_t stage = stages_.size(); stage-- > 0;) {
      const std::size_t first = stage * window_;
      if (step_ >= first && step_ < first + pieces_) post(stages_[stage], step_ - first);
    }
  }
  in_flight_.back().posted = transport_.posted();
  ++step_;
  return Progress::Some;
}

bool Schedule::makes_way_for(const Collective& next) const {
  if (step_ < steps_ || whole_ || relayed_ || ranks_on_.size() == 1) return false;
  const auto* other = static_cast<const std::byte*>(next.buffer.data);
  return std::less_equal()(other + next.buffer.bytes(), buffer_.data()) ||
         std::less_equal()(buffer_.data() + buffer_.size(), other);
}

void Schedule::post_ahead() {
  while (in_flight_.size() < window_ && step_ < steps_) advance();
}

std::array<std::shared_ptr<void>, 2> Schedule::abandon() {
  const Collective* collective = std::exchange(collective_, nullptr);
  in_flight_.clear();
  return {scratch_, collective != nullptr ? collective->buffer.owner : nullptr};
}

// Bruck's all-gather: slot i of the scratch memory gets the buffer of the rank at distance i, and
// each step doubles the slots that are filled.
void Schedule::gather_whole(std::size_t step) {
  const std::size_t bytes = buffer_.size();
  if (step == 0) std::ranges::copy(buffer_, scratch_.get());
  const int filled = 1 << step;
  const std::size_t moved = std::min(filled, size_ - filled) * bytes;
  receive(peer_at(filled), {scratch_.get() + filled * bytes, moved});
  send(peer_at(-filled), {scratch_.get(), moved});
  if (step + 1 < steps_ || bytes == 0) return;
  Sum& sum =
      in_flight_.back().sums.emplace_back(Sum{buffer_, std::vector<const std::byte*>(size_)});
  for (int slot = 0; slot < size_; ++slot) {
    sum.sources[peer_at(slot)] = scratch_.get() + slot * bytes;
  }
}

// Two ranks post their messages to each other in the same order: by stage, and then by owner.
void Schedule::post(Stage stage, std::size_t index) {
  const int host = host_of_[rank_];
  const std::span self(&rank_, 1);
  switch (stage) {
    case Stage::RanksToProxy:
      for (int owner = 0; owner < size_; ++owner) {
        converge(ranks_on_[host], proxy(host, owner), piece(owner, index));
      }
      break;
    case Stage::ProxiesToOwner:
      converge(own_proxies_, rank_, piece(rank_, index));
      for (const int owner : proxied_) converge(self, owner, piece(owner, index));
      break;
    case Stage::OwnerToProxies:
      for (const int owner : proxied_) spread(owner, self, piece(owner, index));
      spread(rank_, own_proxies_, piece(rank_, index));
      break;
    case Stage::ProxyToRanks:
      for (int owner = 0; owner < size_; ++owner) {
        spread(proxy(host, owner), ranks_on_[host], piece(owner, index));
      }
      break;
  }
}

void Schedule::converge(std::span<const int> ranks, int target, std::span<std::byte> piece) {
  const bool broadcasts = collective_->operation == Operation::Broadcast;
  if (target != rank_) {
    if (!broadcasts || speaks_for_root(rank_, target)) send(target, piece);
    return;
  }
  Sum sum{piece, {}};
  for (const int rank : ranks) {
    const std::span slot = rank == rank_ || broadcasts ? piece : next_slot_like(piece);
    if (rank != rank_ && (!broadcasts || speaks_for_root(rank, rank_))) {
      receive(rank, slot);
    }
    sum.sources.push_back(slot.data());
  }
  if (!broadcasts && ranks.size() > 1) in_flight_.back().sums.push_back(std::move(sum));
}

void Schedule::spread(int source, std::span<const int> ranks, std::span<std::byte> piece) {
  // Whoever has the data of a broadcast only needs to hear that its peers take part.
  const auto needed_by = [&](int rank) {
    const bool has =
        collective_->operation == Operation::Broadcast && speaks_for_root(rank, source);
    return has ? piece.first(0) : piece;
  };
  if (source != rank_) return receive(source, needed_by(rank_));
  for (const int rank : ranks) {
    if (rank != rank_) send(rank, needed_by(rank));
  }
}

template <typename Post>
void Schedule::in_messages(int peer, std::span<std::byte> data, Post post) {
  const std::size_t most = host_of_[peer] != host_of_[rank_] ? kEagerBetweenHosts
                           : whole_                          ? kEagerWithinHost
                                                             : data.size();
  do {
    const std::span message = data.first(std::min(most, data.size()));
    (transport_.*post)(peer, tag_, message);
    data = data.subspan(message.size());
  } while (!data.empty());
}

void Schedule::send(int peer, std::span<std::byte> data) {
  in_messages(peer, data, &Transport::send);
}

void Schedule::receive(int peer, std::span<std::byte> data) {
  in_messages(peer, data, &Transport::receive);
}

bool Schedule::speaks_for_root(int rank, int other) const {
  const int root = collective_->root;
  return host_of_[rank] == host_of_[other] ? rank == root : host_of_[rank] == host_of_[root];
}

int Schedule::proxy(int host, int owner) const {
  return host_of_[owner] == host ? owner : ranks_on_[host][owner % ranks_on_[host].size()];
}

std::span<std::byte> Schedule::piece(int owner, std::size_t index) const {
  const std::size_t part_end = std::min((owner + 1) * part_bytes_, buffer_.size());
  const std::size_t begin = std::min(owner * part_bytes_ + index * piece_bytes_, part_end);
  return buffer_.subspan(begin, std::min(piece_bytes_, part_end - begin));
}

std::span<std::byte> Schedule::next_slot_like(std::span<std::byte> piece) {
  std::byte* slot = scratch_.get() + next_slot_++ * slot_bytes_;
  const auto address = [](const std::byte* at) { return reinterpret_cast<std::uintptr_t>(at); };
  return {slot + (address(piece.data()) - address(slot)) % kCacheLine, piece.size()};
}

void Schedule::reserve_scratch(std::size_t bytes) {
  if (scratch_bytes_ >= bytes) return;
  scratch_ = message_memory(bytes);
  scratch_bytes_ = bytes;
}

void Schedule::add_up(const Sum& sum) const {
  const DataType type = collective_->buffer.type;
  std::byte* const data = sum.target.data();
  reduce(type, collective_->op, sum.sources, {&data, 1}, sum.target.size() / size_of(type));
}

}  // namespace allstep::detail::messages
