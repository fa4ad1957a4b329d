#include "collectives/messages/link.h"

#include <ctime>
#include <utility>

#include "common/text.h"

namespace allstep::detail::messages {
namespace {

/// A shorter message is one packet either way.
constexpr std::size_t kShortestCompressed = 1024;
/// Bytes a second, for each rank. The codec is slower than a link above that.
constexpr double kFastLinkRate = 2e9;
/// The time of compressing and decompressing, over that of compressing.
constexpr double kCostAtBothEnds = 1.3;

/// Unlike the wall's time, it does not count the turns that backward gets on the same core.
Seconds time_of_this_thread() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

Link::Link(Transport& transport, const std::vector<std::string>& hosts, Compression compression)
    : transport_(transport), hosts_(hosts, members().size()), compression_(compression) {}

bool Link::is_slow() const {
  const double ranks_a_host = static_cast<double>(members().size()) / hosts_.count();
  return compression_ == Compression::On || (rate_ > 0 && rate_ < kFastLinkRate * ranks_a_host);
}

void Link::send(std::span<const int> peers, Envelope envelope, std::span<const std::byte> data) {
  const auto is_far = [&](int peer) { return hosts_.are_apart(peer, members().rank()); };
  for (const int peer : peers) {
    if (!is_far(peer)) transport_.send(peer, envelope.tag, data);
  }
  const std::size_t copies = std::ranges::count_if(peers, is_far);
  if (copies == 0) return;
  in_messages(data, kEagerBetweenHosts, [&](std::span<const std::byte> message) {
    const std::span sent = compress_if_worthwhile(message, envelope.width, copies);
    for (const int peer : peers) {
      if (is_far(peer)) transport_.send(peer, envelope.tag, sent);
    }
    bytes_ += copies * message.size();
    compressed_bytes_ += copies * sent.size();
  });
}

std::span<const std::byte> Link::compress_if_worthwhile(std::span<const std::byte> message,
                                                        std::size_t width, std::size_t copies) {
  if (!is_slow() || message.size() < kShortestCompressed) return message;
  if (compression_ == Compression::On) return compress(message, width, copies);
  const std::size_t senders = hosts_.neighbours(members().rank()).size();
  const auto time_on_link = [&](std::size_t bytes) {
    return Seconds(static_cast<double>(bytes * copies * senders) / rate_);
  };
  if (!account_.allows_compression()) {
    account_.note_uncompressed(time_on_link(message.size()));
    return message;
  }
  const Seconds start = time_of_this_thread();
  const std::span sent = compress(message, width, copies);
  account_.note_compressed(time_on_link(message.size() - sent.size()),
                           kCostAtBothEnds * (time_of_this_thread() - start));
  return sent;
}

std::span<const std::byte> Link::compress(std::span<const std::byte> message, std::size_t width,
                                          std::size_t copies) {
  if (spare_rooms_.empty()) spare_rooms_.emplace_back(kEagerBetweenHosts);
  const std::span room = std::span(spare_rooms_.back()).first(message.size() - 1);
  const std::optional<std::size_t> length = codec_.compress(message, width, room);
  if (!length) return message;
  outgoing_.push_back({posted() + copies, std::move(spare_rooms_.back())});
  spare_rooms_.pop_back();
  return room.first(*length);
}

void Link::receive(int peer, Envelope envelope, std::span<std::byte> data) {
  if (!hosts_.are_apart(peer, members().rank())) {
    return transport_.receive(peer, envelope.tag, data, nullptr);
  }
  in_messages(data, kEagerBetweenHosts, [&](std::span<std::byte> message) {
    Incoming& incoming =
        incoming_.emplace_back(Incoming{posted() + 1, peer, envelope.width, message});
    transport_.receive(peer, envelope.tag, message, &incoming.length);
  });
}

bool Link::has_finished(std::uint64_t count) {
  if (!transport_.has_finished(count)) return false;
  for (; !outgoing_.empty() && outgoing_.front().posted <= count; outgoing_.pop_front()) {
    spare_rooms_.push_back(std::move(outgoing_.front().room));
  }
  for (; !incoming_.empty() && incoming_.front().posted <= count; incoming_.pop_front()) {
    decompress(incoming_.front());
  }
  return true;
}

void Link::decompress(const Incoming& message) {
  if (message.length == message.data.size()) return;
  if (codec_.decompress(message.data.first(message.length), message.width, message.data)) return;
  throw TransportError(concat(
      "a message from rank ", members().id_of(message.peer), " is damaged: its ", message.length,
      " bytes do not decompress to the ", message.data.size(), " that were expected"));
}

void Link::abandon(std::shared_ptr<void> memory) {
  std::pair all(std::move(memory), std::exchange(outgoing_, {}));
  transport_.abandon(std::make_shared<decltype(all)>(std::move(all)));
  incoming_.clear();
}

}  // namespace allstep::detail::messages
