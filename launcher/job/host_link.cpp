// The link of the node that hosts the coordinator, the port that the other nodes connect to, and
// the store through which the workers find each other.

#include <algorithm>
#include <map>
#include <system_error>

#include "common/address.h"
#include "common/host.h"
#include "common/store_server.h"
#include "launcher/job/coordinator.h"
#include "launcher/job/link.h"
#include "launcher/protocol/join_listener.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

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
        coordinator_(job, worker_port_ ? worker_port_->number() : port_.number(), Clock::now()),
        listener_(rendezvous_.secret) {
    coordinator_.admit(kOwnNode, make_join(job));
    deliver();
  }

  /// Closing first could reset a connection, and lose the Finish on it.
  ~HostLink() override {
    try {
      for (const Time deadline = Clock::now() + 2s; finished_ && Clock::now() < deadline;) {
        forget_broken_peers();
        if (peers_.empty()) return;
        Poller poller;
        for (const auto& [id, peer] : peers_) peer.watch(poller);
        poller.wake_at(deadline);
        poller.wait();
        for (auto& [id, peer] : peers_) peer.receive(poller);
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
    listener_.watch(poller);
    for (const auto& [id, peer] : peers_) peer.watch(poller);
  }

  std::vector<Message> receive(const Poller& poller) override {
    for (auto& [id, peer] : peers_) {
      for (const Message& message : peer.receive(poller)) coordinator_.receive(id, message);
      if (peer.fault()) coordinator_.lose(id, *peer.fault());
    }
    forget_broken_peers();
    for (auto& caller : listener_.receive(poller)) handle_join(caller);
    deliver();
    return std::exchange(inbox_, {});
  }

 private:
  bool several_nodes() const { return rendezvous_.max_nodes > 1; }

  void forget_broken_peers() {
    std::erase_if(peers_, [](const auto& entry) { return entry.second.fault(); });
  }

  void handle_join(JoinListener::Caller& caller) {
    const NodeId id = ++last_id_;
    if (const auto refusal = reason_to_refuse(id, caller)) {
      caller.channel.send(Finish{kUsageCode, *refusal});
      if (refusals_++ < kMostRefusalsTold) {
        inbox_.emplace_back(Note{concat("turned away a node at ", caller.address, ": ", *refusal)});
      }
      return;
    }
    peers_.emplace(id, listener_.welcome(caller, rendezvous_.heartbeat, rendezvous_.silence));
  }

  std::optional<std::string> reason_to_refuse(NodeId id, const JoinListener::Caller& caller) {
    if (!caller.knows_secret) return "the job has another ALLSTEP_SECRET";
    if (caller.join.run_id != rendezvous_.run_id) return "the job has another --rdzv-id";
    return coordinator_.admit(id, caller.join);
  }

  void deliver() {
    has_news_ = false;
    coordinator_.decide(Clock::now());
    // In a static job the port is rank 0's from the moment that any node is told to start.
    const bool listening = several_nodes() && (worker_port_ || coordinator_.gathering());
    if (!listening) listener_.listen_on({});
    if (listening && !listener_.is_listening())
      listener_.listen_on(port_.listen(rendezvous_.local_addr));
    for (auto& [id, message] : coordinator_.take_outbox()) {
      if (auto* start = std::get_if<Start>(&message); start != nullptr && serves_store_) {
        offer_store(*start);
      }
      if (id == kOwnNode) {
        finished_ = finished_ || std::holds_alternative<Finish>(message);
        inbox_.push_back(std::move(message));
      } else if (const auto peer = peers_.find(id); peer != peers_.end()) {
        peer->second.send(message);
      }
    }
    if (finished_) listener_.listen_on({});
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
  JoinListener listener_;
  std::map<NodeId, Channel> peers_;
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
