#include "collectives/messages/tcp.h"

#include <algorithm>
#include <map>

#include "collectives/messages/communicator.h"
#include "collectives/store_gather.h"
#include "common/socket.h"
#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail::messages {
namespace {

constexpr Seconds kLongestDial{20};
/// A peer is at most a few windows of these ahead, which must fit in a socket's inbox.
constexpr std::size_t kTcpPieceBytes = std::size_t{128} << 10;

/// A rank dials a peer when it first has something for it, and only writes to that socket. So a job
/// has only the sockets that its schedules use, and closing one loses nothing that was sent.
class TcpTransport final : public Transport {
 public:
  /// Collective.
  TcpTransport(Members members, Store& store, const Monitor& monitor, Seconds timeout)
      : members_(std::move(members)),
        dial_limit_(std::min(timeout, kLongestDial)),
        server_("", 0, 2 * members_.size()) {
    const std::vector<std::string>& hosts = monitor.hosts();
    const std::string own = wire::pack(monitor.own_address(), server_.port(), token_);
    for (const std::string& bytes :
         exchange_values(store, members_.rank(), members_.size(), "tcp/ports", own)) {
      wire::Reader in(bytes);
      Destination peer{in.text(), in.number<int>(), in.text()};
      const std::string& host = hosts[destinations_.size()];
      if (host == hosts[0]) peer.address = monitor.hub_address();
      if (host == hosts[members_.rank()]) peer.address = "127.0.0.1";
      destinations_.push_back(std::move(peer));
    }
  }

  const Members& members() const override { return members_; }

  void send(int peer, std::uint64_t tag, std::span<const std::byte> data) override {
    const std::string_view bytes(reinterpret_cast<const char*>(data.data()), data.size());
    socket_to(peer).send(wire::pack(tag, bytes));
    pending_.push_back({.peer = peer, .sends = true});
  }

  void receive(int peer, std::uint64_t tag, std::span<std::byte> data) override {
    pending_.push_back({.peer = peer, .tag = tag, .data = data});
  }

  std::uint64_t posted() const override { return finished_ + pending_.size(); }

  bool has_finished(std::uint64_t count) override {
    for (auto& [peer, socket] : outgoing_) {
      if (socket.congested()) socket.pump();
    }
    server_.serve(Seconds(0), wakeup_, [&](net::Server::Client& client) { take_from(client); });
    for (; finished_ < count; ++finished_, pending_.pop_front()) {
      const Message& next = pending_.front();
      if (next.sends ? outgoing_.at(next.peer).congested() : !deliver(next)) return false;
    }
    return true;
  }

  void abandon(std::shared_ptr<void> /*memory*/) noexcept override { pending_.clear(); }

 private:
  struct Destination {
    std::string address;
    int port;
    std::string token;
  };
  struct Message {
    int peer = 0;
    bool sends = false;
    std::uint64_t tag = 0;
    std::span<std::byte> data;
  };

  net::Socket& socket_to(int peer) {
    if (const auto known = outgoing_.find(peer); known != outgoing_.end()) return known->second;
    const Destination& destination = destinations_[peer];
    net::Socket socket = net::Socket::connect(destination.address, destination.port, dial_limit_);
    if (!socket.open()) {
      throw TransportError(concat("no answer from rank ", members_.id_of(peer), " at ",
                                  net::name_endpoint(destination.address, destination.port),
                                  " (the hosts must accept each other's connections)"));
    }
    socket.send(wire::pack(destination.token, members_.rank()));
    return outgoing_[peer] = std::move(socket);
  }

  /// The server forgets a client that has gone, so its bytes are kept here.
  void take_from(net::Server::Client& client) {
    std::string& inbox = client.socket.inbox();
    if (client.id < 0) {
      wire::Reader hello(inbox);
      const bool is_invited = hello.view() == token_;
      const int peer = hello.number<int>();
      if (!hello.ok()) return;
      if (!is_invited || peer < 0 || peer >= members_.size()) return client.socket.close();
      client.id = peer;
      inbox.erase(0, inbox.size() - hello.rest().size());
    }
    incoming_[client.id] += inbox;
    inbox.clear();
  }

  /// A message of another call stays where it is, until the monitor has named the mismatch.
  bool deliver(const Message& message) {
    std::string& bytes = incoming_[message.peer];
    wire::Reader in(bytes);
    const auto tag = in.number<std::uint64_t>();
    const std::string_view data = in.view();
    if (!in.ok() || tag != message.tag || data.size() != message.data.size()) return false;
    std::ranges::copy(std::as_bytes(std::span(data)), message.data.begin());
    bytes.erase(0, bytes.size() - in.rest().size());
    return true;
  }

  Members members_;
  Seconds dial_limit_;
  std::string token_ = random_token();
  net::Server server_;
  net::Wakeup wakeup_;
  std::vector<Destination> destinations_;
  std::map<int, net::Socket> outgoing_;
  std::map<int, std::string> incoming_;
  std::deque<Message> pending_;
  std::uint64_t finished_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> connect_tcp(Store& store, int rank, int size, Seconds timeout) {
  const Members members = store.members(rank, size);
  auto monitor = std::make_unique<Monitor>(members, store, "tcp/monitor");
  auto transport = std::make_unique<TcpTransport>(members, store, *monitor, timeout);
  return std::make_unique<MessageCommunicator>(
      "tcp", std::move(monitor), std::move(transport),
      Options{.timeout = timeout, .piece_bytes = kTcpPieceBytes});
}

}  // namespace allstep::detail::messages
