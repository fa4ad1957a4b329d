// The link of the node that hosts the coordinator, the port that the other nodes connect to, and
// the store through which the workers find each other.

#include <algorithm>
#include <cerrno>
#include <map>

#include <system_error>
#include "common/host.h"
#include "common/socket.h"
#include "common/store_server.h"
#include "launcher/job/coordinator.h"
#include "launcher/job/link.h"
#include "launcher/protocol/channel.h"
#include "launcher/protocol/hmac.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToJoin = 10s;
/// Connections that have not yet proved anything. The oldest makes way for a new one.
constexpr std::ptrdiff_t kMostUnverified = 256;
constexpr int kMostRefusalsTold = 10;

class HostLink final : public CoordinatorLink {
 public:
  HostLink(const JobSpec& job, Port port)
      : rendezvous_(job.rendezvous),
        // The ranks that mpirun starts meet through MPI.
        serves_store_(job.layer == Layer::Direct),
        port_(std::move(port)),
        // Nodes may join an elastic job at any time, so its port is never free for the workers.
        worker_port_(several_nodes() && (!rendezvous_.node_rank || job.min_ranks > 0)
                         ? Port::reserve(0)
                         : std::nullopt),
        coordinator_(job, worker_port_ ? worker_port_->number() : port_.number(), Clock::now()) {
    coordinator_.admit(kOwnNode, make_join(job));
    deliver();
  }

  /// Closing first could reset a connection, and lose the Finish on it.
  ~HostLink() override {
    try {
      for (const Time deadline = Clock::now() + 2s; finished_ && Clock::now() < deadline;) {
        std::erase_if(peers_, [](const auto& entry) {
          return !entry.second.admitted || entry.second.channel.fault();
        });
        if (peers_.empty()) return;
        Poller poller;
        for (const auto& [id, peer] : peers_) peer.channel.watch(poller);
        poller.wake_at(deadline);
        poller.wait();
        for (auto& [id, peer] : peers_) peer.channel.receive(poller);
      }
    } catch (const std::exception&) {
      return;  // The nodes then learn of the end from their closed connections.
    }
  }

  void send(const Message& message) override {
    coordinator_.receive(kOwnNode, message);
    has_news_ = true;
  }

  void watch(Poller& poller) override {
    poller.wake_at(has_news_ || !inbox_.empty() ? Time() : coordinator_.deadline());
    if (Clock::now() >= accept_from_) {
      poller.watch(listener_.get());
    } else {
      poller.wake_at(accept_from_);
    }
    for (const auto& [id, peer] : peers_) peer.channel.watch(poller);
  }

  std::vector<Message> receive(const Poller& poller) override {
    for (auto& [id, peer] : peers_) {
      for (const Message& message : peer.channel.receive(poller)) {
        if (peer.admitted) {
          coordinator_.receive(id, message);
        } else if (!peer.channel.fault()) {
          handle_join(id, peer, message);
        }
      }
      if (peer.channel.fault()) coordinator_.lose(id, *peer.channel.fault());
    }
    std::erase_if(peers_, [](const auto& entry) { return entry.second.channel.fault(); });
    if (poller.ready(listener_.get())) accept_one();
    deliver();
    return std::exchange(inbox_, {});
  }

 private:
  struct Peer {
    Channel channel;
    std::string address;
    Hello hello;
    bool admitted = false;
  };

  bool several_nodes() const { return rendezvous_.max_nodes > 1; }

  void accept_one() {
    net::Address from;
    FileDescriptor socket = net::accept_from(listener_, &from);
    if (!socket) {
      if (errno == EMFILE || errno == ENFILE) accept_from_ = Clock::now() + 100ms;
      return;
    }
    const auto stranger = [](const auto& entry) { return !entry.second.admitted; };
    if (std::ranges::count_if(peers_, stranger) >= kMostUnverified) {
      peers_.erase(std::ranges::find_if(peers_, stranger));
    }
    Peer peer{Channel(std::move(socket), kTimeToJoin), from.host(),
              Hello{.challenge = random_bytes(16)}};
    peer.channel.send(peer.hello);
    peers_.emplace(++last_id_, std::move(peer));
  }

  void handle_join(NodeId id, Peer& peer, const Message& message) {
    const auto* join = std::get_if<Join>(&message);
    if (join == nullptr) return peer.channel.fail("it is not a launcher");
    if (const auto refusal = reason_to_refuse(id, peer, *join)) {
      peer.channel.send(Finish{kUsageCode, *refusal});
      peer.channel.fail(*refusal);
      if (refusals_++ < kMostRefusalsTold) {
        inbox_.emplace_back(Note{concat("turned away a node at ", peer.address, ": ", *refusal)});
      }
      return;
    }
    peer.admitted = true;
    peer.channel.keep_alive(rendezvous_.heartbeat, rendezvous_.silence);
    peer.channel.send(Welcome{coordinator_proof(rendezvous_.secret, *join),
                              static_cast<int>(rendezvous_.heartbeat.count()),
                              static_cast<int>(rendezvous_.silence.count())});
  }

  std::optional<std::string> reason_to_refuse(NodeId id, const Peer& peer, const Join& join) {
    if (!same_digest(join.proof, node_proof(rendezvous_.secret, peer.hello, join))) {
      return "the job has another ALLSTEP_SECRET";
    }
    if (join.run_id != rendezvous_.run_id) return "the job has another --rdzv-id";
    return coordinator_.admit(id, join);
  }

  void deliver() {
    has_news_ = false;
    coordinator_.decide(Clock::now());
    // In a static job the port is rank 0's from the moment that any node is told to start.
    const bool listening = several_nodes() && (worker_port_ || coordinator_.gathering());
    if (!listening) listener_ = {};
    if (listening && !listener_) listener_ = port_.listen(rendezvous_.local_addr);
    for (auto& [id, message] : coordinator_.take_outbox()) {
      if (auto* start = std::get_if<Start>(&message); start != nullptr && serves_store_) {
        offer_store(*start);
      }
      if (id == kOwnNode) {
        finished_ = finished_ || std::holds_alternative<Finish>(message);
        inbox_.push_back(std::move(message));
      } else if (const auto peer = peers_.find(id); peer != peers_.end()) {
        peer->second.channel.send(message);
      }
    }
    if (finished_) listener_ = {};
  }

  /// A generation starts only when the last has ended on all nodes, so its store can then go.
  void offer_store(Start& start) {
    if (!store_ || store_generation_ != start.generation) {
      store_generation_ = start.generation;
      store_socket_ = several_nodes() ? "" : "@allstep-store-" + random_token();
      const std::string& own_address = rendezvous_.local_addr;
      const std::string host = !several_nodes()             ? store_socket_
                               : net::is_local(own_address) ? own_address
                                                            : "";
      try {
        store_.emplace(host, 0, start.world_size, /*linger=*/Seconds(0));
      } catch (const std::system_error& error) {
        throw Error("cannot serve the workers' store: " + error.code().message());
      }
    }
    start.store_port = store_->port();
    start.store_socket = store_socket_;
  }

  const Rendezvous& rendezvous_;
  bool serves_store_;
  std::optional<StoreServer> store_;
  int store_generation_ = 0;
  std::string store_socket_;
  Port port_;
  std::optional<Port> worker_port_;
  Coordinator coordinator_;
  FileDescriptor listener_;
  Time accept_from_;
  std::map<NodeId, Peer> peers_;
  NodeId last_id_ = kOwnNode;
  int refusals_ = 0;
  std::vector<Message> inbox_;
  bool has_news_ = false;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<CoordinatorLink> make_host_link(const JobSpec& job, Port port) {
  return std::make_unique<HostLink>(job, std::move(port));
}

}  // namespace allstep::launcher
