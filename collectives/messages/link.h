#pragma once

#include <algorithm>
#include <atomic>
#include <deque>

#include "collectives/messages/codec.h"
#include "collectives/messages/compression.h"
#include "collectives/messages/hosts.h"
#include "collectives/messages/transport.h"

namespace allstep::detail::messages {

/// Open MPI begins a longer message with a handshake. Between hosts that queues behind the data,
/// and the link stands idle until both sides have polled.
constexpr std::size_t kEagerBetweenHosts = 65000;

/// Calls `post` with `data` in stretches of at most `most` bytes, and once if it is empty.
template <typename Byte, typename Post>
void in_messages(std::span<Byte> data, std::size_t most, const Post& post) {
  do {
    const std::span message = data.first(std::min(most, data.size()));
    post(message);
    data = data.subspan(message.size());
  } while (!data.empty());
}

/// What both ends know of a collective's messages.
struct Envelope {
  std::uint64_t tag = 0;
  std::size_t width = 1;  ///< The size of an element.
};

/// A rank's use of its Transport. What goes to another host is cut into short messages, and each of
/// those may be compressed.
///
/// The sender decides that alone. A message has no header: it is compressed if it is shorter than
/// the receiver expects. So one that is not costs nothing, and lands where it belongs.
class Link {
 public:
  Link(Transport& transport, const std::vector<std::string>& hosts, Compression compression);

  const Members& members() const { return transport_.members(); }
  const Hosts& hosts() const { return hosts_; }

  bool needs_rate() const { return compression_ == Compression::Auto && hosts_.count() > 1; }
  /// The slowest link's bytes a second, which the ranks of a host share. Compression::Auto
  /// compresses nothing until it is known.
  void set_rate(double rate) { rate_ = rate; }
  /// Whether compression may pay. Ranks that have been given the same rate answer alike.
  bool is_slow() const;
  /// Any thread may call it.
  Traffic traffic() const { return {bytes_, compressed_bytes_, rate_}; }

  /// These are the Transport's. Data for several `peers` is compressed once.
  void send(std::span<const int> peers, Envelope envelope, std::span<const std::byte> data);
  void send(int peer, Envelope envelope, std::span<const std::byte> data) {
    send({&peer, 1}, envelope, data);
  }
  void receive(int peer, Envelope envelope, std::span<std::byte> data);
  std::uint64_t posted() const { return transport_.posted(); }
  bool has_finished(std::uint64_t count);
  void abandon(std::shared_ptr<void> memory);

 private:
  using Room = std::vector<std::byte>;

  struct Outgoing {
    std::uint64_t posted = 0;  ///< The transport's count after its last copy.
    Room room;
  };
  struct Incoming {
    std::uint64_t posted = 0;
    int peer = 0;
    std::size_t width = 1;
    std::span<std::byte> data;
    std::size_t length = 0;  ///< The transport writes it.
  };

  /// Returns what to send in place of `message`, which may be `message` itself.
  std::span<const std::byte> compress_if_worthwhile(std::span<const std::byte> message,
                                                    std::size_t width, std::size_t copies);
  std::span<const std::byte> compress(std::span<const std::byte> message, std::size_t width,
                                      std::size_t copies);
  void decompress(const Incoming& message);

  Transport& transport_;
  Hosts hosts_;
  Compression compression_;
  CompressionAccount account_;
  Codec codec_;
  std::deque<Outgoing> outgoing_;
  std::deque<Incoming> incoming_;
  std::vector<Room> spare_rooms_;
  std::atomic<double> rate_ = 0;
  std::atomic<std::uint64_t> bytes_ = 0;
  std::atomic<std::uint64_t> compressed_bytes_ = 0;
};

}  // namespace allstep::detail::messages
