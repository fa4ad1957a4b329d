#include "collectives/messages/tcp.h"

#include <algorithm>
#include <map>

#include "collectives/store_gather.h"
#include "common/guest_list.h"
#include "common/socket.h"
#include "common/text.h"
#include "common/wire.h"

namespace allstep::detail::messages {
namespace {

constexpr Seconds kLongestDial{20};
/// A peer is at most a few windows of these ahead, which must fit in a socket's inbox.
constexpr std::size_t kTcpPieceBytes = std::size_t{128} << 10;

/// The addresses by which the ranks reach each other, as they found them on the way to the
/// monitor's hub on rank 0's host.
class Routes {
 public:
  /// Collective.
  Routes(const Members& members, Store& store, const Monitor& monitor) : hosts_(monitor.hosts()) {
    const std::string own = wire::pack(monitor.own_address(), monitor.hub_address());
    for (const std::string& bytes :
         exchange_values(store, members.rank(), members.size(), "tcp/routes", own)) {
      wire::Reader in(bytes);
      own_addresses_.push_back(in.text());
      hub_addresses_.push_back(in.text());
    }
  }

  std::string address(int from, int to) const {
    if (hosts_[from] == hosts_[to]) return "127.0.0.1";
    return hosts_[to] == hosts_[0] ? hub_addresses_[from] : own_addresses_[to];
  }

 private:
  std::vector<std::string> hosts_;
  std::vector<std::string> own_addresses_;
  std::vector<std::string> hub_addresses_;
};

/// A rank dials a peer when it first has something for it, and only writes to that socket. So a job
/// has only the sockets that its schedules use, and closing one loses nothing that was sent.
class TcpTransport final : public Transport {
 public:
  /// Collective.
  TcpTransport(Members members, Store& store, const Monitor& monitor, Seconds timeout)
      : members_(std::move(members)),
        dial_limit_(std::min(timeout, kLongestDial)),
        guests_(store.secret() + token_, members_.size()),
        server_(2 * members_.size()) {
    const int rank = members_.rank();
    const int size = members_.size();
    const Routes routes(members_, store, monitor);
    // A rank listens only at the addresses that its peers will dial.
    std::map<std::string, int> ports;
    std::string own = wire::pack(token_);
    for (int peer = 0; peer < size; ++peer) {
      const std::string address = routes.address(peer, rank);
      if (ports.contains(address)) continue;
      own += wire::pack(address, ports[address] = server_.listen({address, 0}));
    }
    const std::vector<std::string> offers = exchange_values(store, rank, size, "tcp/ports", own);
    for (int peer = 0; peer < size; ++peer) {
      wire::Reader in(offers[peer]);
      Destination destination{.address = routes.address(rank, peer),
                              .key = store.secret() + in.text()};
      while (in.more()) {
        const bool is_ours = in.view() == destination.address;
        if (const int port = in.number<int>(); is_ours) destination.port = port;
      }
      destinations_.push_back(std::move(destination));
    }
  }

  const Members& members() const override { return members_; }

  void send(int peer, std::uint64_t tag, std::span<const std::byte> data) override {
    const std::string_view bytes(reinterpret_cast<const char*>(data.data()), data.size());
    socket_to(peer).send(wire::pack(tag, bytes));
    pending_.push_back({.peer = peer, .sends = true});
  }

  void receive(int peer, std::uint64_t tag, std::span<std::byte> data,
               std::size_t* length) override {
    pending_.push_back({.peer = peer, .tag = tag, .data = data, .length = length});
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
    int port = 0;
    std::string key;
  };
  struct Message {
    int peer = 0;
    bool sends = false;
    std::uint64_t tag = 0;
    std::span<std::byte> data;
    std::size_t* length = nullptr;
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
    socket.send(GuestList::ticket(destination.key, members_.rank()));
    return outgoing_[peer] = std::move(socket);
  }

  /// The server forgets a client that has gone, so its bytes are kept here.
  void take_from(net::Server::Client& client) {
    std::string& inbox = client.socket.inbox();
    if (client.id < 0) {
      wire::Reader hello(inbox);
      const std::optional<int> peer = guests_.admit(hello);
      if (!hello.ok()) return;
      if (!peer) return client.socket.close();
      client.id = *peer;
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
    const bool fits = message.length != nullptr ? data.size() <= message.data.size()
                                                : data.size() == message.data.size();
    if (!in.ok() || tag != message.tag || !fits) return false;
    if (message.length != nullptr) *message.length = data.size();
    std::ranges::copy(std::as_bytes(std::span(data)), message.data.begin());
    bytes.erase(0, bytes.size() - in.rest().size());
    return true;
  }

  Members members_;
  Seconds dial_limit_;
  std::string token_ = random_token();
  GuestList guests_;
  net::Server server_;
  net::Wakeup wakeup_;
  std::vector<Destination> destinations_;
  std::map<int, net::Socket> outgoing_;
  std::map<int, std::string> incoming_;
  std::deque<Message> pending_;
  std::uint64_t finished_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> connect_tcp(Store& store, int rank, int size, Options options) {
  options.piece_bytes = std::min(options.piece_bytes, kTcpPieceBytes);
  const Members members = store.members(rank, size);
  auto monitor = std::make_unique<Monitor>(members, store, "tcp/monitor");
  auto transport = std::make_unique<TcpTransport>(members, store, *monitor, options.timeout);
  return std::make_unique<MessageCommunicator>("tcp", std::move(monitor), std::move(transport),
                                               options);
}

}  // namespace allstep::detail::messages
