// The link of the node that hosts the coordinator, the port that the other nodes connect to, and
// the store through which the workers find each other.

#include <algorithm>
#include <map>
#include <set>

#include "common/host.h"
#include "launcher/job/coordinator.h"
#include "launcher/job/link.h"
#include "launcher/job/worker_store.h"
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
    const Join own = make_join(job);
    known_work_.insert(own.work);
    coordinator_.admit(kOwnNode, own);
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
    known_work_.insert(caller.join.work);
    peers_.emplace(id, listener_.welcome(caller, rendezvous_.heartbeat, rendezvous_.silence));
  }

  std::optional<std::string> reason_to_refuse(NodeId id, const JoinListener::Caller& caller) {
    if (!caller.knows_secret) return "the job has another ALLSTEP_SECRET";
    if (caller.join.run_id != rendezvous_.run_id) return "the job has another --rdzv-id";
    if (!may_belong(caller.join)) {
      return "another job has this endpoint, with another command, folder, script or config; "
             "choose another port, or give the nodes of one job the same --rdzv-id";
    }
    return coordinator_.admit(id, caller.join);
  }

  /// Without a name, a job knows its nodes by their work. Only those that found a job of a fixed
  /// size may differ in it, as they do if each is told its number.
  bool may_belong(const Join& join) const {
    const bool is_founding = !generation_ && rendezvous_.min_nodes == rendezvous_.max_nodes;
    return is_founding || known_work_.contains(join.work);
  }

  void deliver() {
    has_news_ = false;
    coordinator_.decide(Clock::now());
    // In a static job the port is rank 0's from the moment that any node is told to start.
    const bool listening = several_nodes() && (worker_port_ || coordinator_.gathering());
    if (!listening) listener_.listen_on({});
    if (listening && !listener_.is_listening())
      listener_.listen_on(port_.listen(rendezvous_.local_addr, rendezvous_.host));
    for (auto& [id, message] : coordinator_.take_outbox()) {
      if (auto* start = std::get_if<Start>(&message)) complete(*start, id);
      if (id == kOwnNode) {
        finished_ = finished_ || std::holds_alternative<Finish>(message);
        inbox_.push_back(std::move(message));
      } else if (const auto peer = peers_.find(id); peer != peers_.end()) {
        peer->second.send(message);
      }
    }
    if (finished_) listener_.listen_on({});
  }

  /// Adds the generation's nonce and store. A generation starts only when the last has ended on all
  /// nodes, so its store can then go.
  void complete(Start& start, NodeId id) {
    if (std::exchange(generation_, start.generation) != start.generation) {
      nonce_ = random_token();
      store_.reset();
    }
    start.nonce = nonce_;
    if (!serves_store_) return;
    if (!store_) store_.emplace(rendezvous_, start);
    if (id == kOwnNode) return store_->offer_to_own_node(start);
    if (const auto peer = peers_.find(id); peer != peers_.end() && !peer->second.fault()) {
      store_->offer_to_other_node(start, peer->second.local_host());
    }
  }

  const Rendezvous& rendezvous_;
  bool serves_store_;
  std::optional<int> generation_;  ///< The last that has started.
  std::string nonce_;
  std::optional<WorkerStore> store_;
  std::set<std::string> known_work_;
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
