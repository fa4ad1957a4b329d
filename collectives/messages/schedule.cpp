#include "collectives/messages/schedule.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <functional>
#include <optional>
#include <utility>

#include "collectives/messages/memory.h"
#include "collectives/reduce.h"

namespace allstep::detail::messages {
namespace {

/// Up to this many bytes from all peers together, latency counts for more than volume.
constexpr std::size_t kGatherWhole = std::size_t{16} << 10;
/// Open MPI begins a longer message within a host with a handshake. Two short ones are faster.
constexpr std::size_t kEagerWithinHost = 4000;
/// Enough to keep a link busy between two calls.
constexpr std::size_t kWindowBetweenHosts = 4;
constexpr std::size_t kWidestType = 8;
constexpr std::size_t kCacheLine = 64;

std::size_t divide_up(std::size_t number, std::size_t by) { return (number + by - 1) / by; }

/// While it lives, the thread rounds to nearest and keeps subnormal numbers, whatever the program
/// has set. Hosts that each make the same sum then get the same bits, on whichever thread.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

}  // namespace

Schedule::Schedule(Link& link, std::size_t piece_bytes)
    : link_(link),
      hosts_(link.hosts()),
      rank_(link.members().rank()),
      size_(link.members().size()),
      piece_bytes_(std::clamp(piece_bytes, kWidestType, std::size_t{1} << 30) / kWidestType *
                   kWidestType),
      relay_(link, piece_bytes_) {
  for (int host = 0; host < hosts_.count(); ++host) {
    own_proxies_.push_back(hosts_.proxy(host, rank_));
  }
  for (int owner = 0; owner < size_; ++owner) {
    if (owner != rank_ && hosts_.proxy(hosts_.of_rank[rank_], owner) == rank_)
      proxied_.push_back(owner);
  }
}

void Schedule::begin(const Collective& collective) {
  const Buffer& buffer = collective.buffer;
  collective_ = &collective;
  buffer_ = {static_cast<std::byte*>(buffer.data), buffer.bytes()};
  envelope_ = {collective.signature(), size_of(buffer.type)};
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
    const Relay::Plan plan = relay_.begin(collective, envelope_);
    steps_ = plan.steps;
    reserve_scratch(plan.scratch_bytes);
  } else {
    plan_stages();
  }
}

void Schedule::plan_stages() {
  const Operation operation = collective_->operation;
  const bool within_hosts = hosts_.count() < size_;
  const bool between_hosts = hosts_.count() > 1;
  const bool swaps = operation == Operation::AllReduce && hosts_.count() == 2 && link_.is_slow();
  stages_.clear();
  if (operation != Operation::AllGather) {
    if (within_hosts) stages_.push_back(Stage::RanksToProxy);
    if (between_hosts) stages_.push_back(swaps ? Stage::ProxyToProxy : Stage::ProxiesToOwner);
  }
  if (operation != Operation::ReduceScatter) {
    if (between_hosts && !swaps) stages_.push_back(Stage::OwnerToProxies);
    if (within_hosts) stages_.push_back(Stage::ProxyToRanks);
  }
  part_bytes_ = divide_up(collective_->buffer.count, size_) * size_of(collective_->buffer.type);
  pieces_ = divide_up(part_bytes_, piece_bytes_);
  window_ = between_hosts ? std::min(kWindowBetweenHosts, pieces_) : 1;
  steps_ = pieces_ + (stages_.size() - 1) * window_;
  if (operation != Operation::AllReduce && operation != Operation::ReduceScatter) return;
  slot_bytes_ = std::min(part_bytes_, piece_bytes_) + kCacheLine;
  const std::size_t parts = proxied_.size() + 1;
  slots_per_step_ =
      parts * (hosts_.neighbours(rank_).size() - 1) + (swaps ? parts : hosts_.count() - 1);
  reserve_scratch(window_ * slots_per_step_ * slot_bytes_);
}

Schedule::Progress Schedule::advance() {
  if (in_flight_.size() == window_ || (step_ == steps_ && !in_flight_.empty())) {
    if (!link_.has_finished(in_flight_.front().posted)) return Progress::None;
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
  in_flight_.back().posted = link_.posted();
  ++step_;
  return Progress::Some;
}

bool Schedule::makes_way_for(const Collective& next) const {
  if (step_ < steps_ || whole_ || relayed_ || hosts_.count() == 1) return false;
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
  const auto longest_to = [&](int peer) {
    return hosts_.are_apart(peer, rank_) ? moved : kEagerWithinHost;
  };
  const int source = peer_at(filled);
  const int target = peer_at(-filled);
  in_messages(std::span(scratch_.get() + filled * bytes, moved), longest_to(source),
              [&](auto message) { link_.receive(source, envelope_, message); });
  in_messages(std::span(scratch_.get(), moved), longest_to(target),
              [&](auto message) { link_.send(target, envelope_, message); });
  if (step + 1 < steps_ || bytes == 0) return;
  Sum& sum =
      in_flight_.back().sums.emplace_back(Sum{buffer_, std::vector<const std::byte*>(size_)});
  for (int slot = 0; slot < size_; ++slot) {
    sum.sources[peer_at(slot)] = scratch_.get() + slot * bytes;
  }
}

// Two ranks post their messages to each other in the same order: by stage, and then by owner.
void Schedule::post(Stage stage, std::size_t index) {
  const int host = hosts_.of_rank[rank_];
  const std::span self(&rank_, 1);
  switch (stage) {
    case Stage::RanksToProxy:
      for (int owner = 0; owner < size_; ++owner) {
        converge(hosts_.ranks_on[host], hosts_.proxy(host, owner), piece(owner, index));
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
    case Stage::ProxyToProxy:
      for (int owner = 0; owner < size_; ++owner) {
        if (hosts_.proxy(host, owner) == rank_) swap_addends(owner, piece(owner, index));
      }
      break;
    case Stage::ProxyToRanks:
      for (int owner = 0; owner < size_; ++owner) {
        spread(hosts_.proxy(host, owner), hosts_.ranks_on[host], piece(owner, index));
      }
      break;
  }
}

void Schedule::converge(std::span<const int> ranks, int target, std::span<std::byte> piece) {
  const bool broadcasts = collective_->operation == Operation::Broadcast;
  if (target != rank_) {
    if (!broadcasts || speaks_for_root(rank_, target)) link_.send(target, envelope_, piece);
    return;
  }
  Sum sum{piece, {}};
  for (const int rank : ranks) {
    const std::span slot = rank == rank_ || broadcasts ? piece : next_slot_like(piece);
    if (rank != rank_ && (!broadcasts || speaks_for_root(rank, rank_))) {
      link_.receive(rank, envelope_, slot);
    }
    sum.sources.push_back(slot.data());
  }
  if (!broadcasts && ranks.size() > 1) in_flight_.back().sums.push_back(std::move(sum));
}

void Schedule::spread(int source, std::span<const int> ranks, std::span<std::byte> piece) {
  // Whoever has the data of a broadcast only needs to hear that its peers take part.
  const auto has_it = [&](int rank) {
    return collective_->operation == Operation::Broadcast && speaks_for_root(rank, source);
  };
  if (source != rank_) {
    return link_.receive(source, envelope_, has_it(rank_) ? piece.first(0) : piece);
  }
  std::vector<int> in_need;
  for (const int rank : ranks) {
    if (rank == rank_) continue;
    if (has_it(rank)) {
      link_.send(rank, envelope_, {});
    } else {
      in_need.push_back(rank);
    }
  }
  link_.send(in_need, envelope_, piece);
}

void Schedule::swap_addends(int owner, std::span<std::byte> piece) {
  const int host = hosts_.of_rank[rank_];
  const int other = hosts_.proxy(1 - host, owner);
  const std::span slot = next_slot_like(piece);
  link_.receive(other, envelope_, slot);
  link_.send(other, envelope_, piece);
  Sum sum{piece, {slot.data(), slot.data()}};
  sum.sources[host] = piece.data();
  in_flight_.back().sums.push_back(std::move(sum));
}

bool Schedule::speaks_for_root(int rank, int other) const {
  const int root = collective_->root;
  return hosts_.are_apart(rank, other) ? !hosts_.are_apart(rank, root) : rank == root;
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
  std::optional<DefaultArithmetic> arithmetic;
  if (!whole_) arithmetic.emplace();
  const DataType type = collective_->buffer.type;
  std::byte* const data = sum.target.data();
  reduce(type, collective_->op, sum.sources, {&data, 1}, sum.target.size() / size_of(type));
}

}  // namespace allstep::detail::messages
