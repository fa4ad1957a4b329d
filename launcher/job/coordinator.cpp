#include "launcher/job/coordinator.h"

#include <algorithm>
#include <csignal>
#include <map>

#include "common/host.h"
#include "launcher/job/cause.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

/// How long the rank that another one blames gets to print its own error and exit.
constexpr int kBlamedPatienceMs = 1000;
/// How long ranks get that have agreed to end, and may still be saving or explaining why.
constexpr int kAgreedPatienceMs = 5000;

/// A scheduler that ends the whole job signals its nodes at about the same time.
constexpr Duration kSignalsApart = std::chrono::seconds(1);

std::string node_range(int least, int most) {
  return least == most ? concat(least) : concat(least, ':', most);
}

std::string counted(int number, const std::string& noun) {
  return concat(number, ' ', noun, number == 1 ? "" : "s");
}

/// Only rank 0 of allstep's programs explains a failure that all ranks share, such as divergence.
bool is_wordless(const Exit& exit) {
  return exit.code == kFailedCode && exit.stderr_tail.empty() && !find_blame(exit);
}

}  // namespace

Coordinator::Coordinator(const JobSpec& job, int master_port, Time now)
    : job_(job),
      master_port_(master_port),
      launch_id_(random_token()),
      gathering_since_(now),
      reminder_at_(now + kFirstReminder) {}

std::optional<std::string> Coordinator::admit(NodeId id, const Join& join) {
  const Rendezvous& own = job_.rendezvous;
  if (phase_ == Phase::Finished) return "the job has ended";
  if (join.min_nodes != own.min_nodes || join.max_nodes != own.max_nodes) {
    return concat("the job has --nnodes ", node_range(own.min_nodes, own.max_nodes), ", not ",
                  node_range(join.min_nodes, join.max_nodes));
  }
  const Join& precedent = nodes_.size() > 1 ? nodes_.back().join : join;
  const bool is_static = own.may_be_static ? precedent.node_rank >= 0 : own.node_rank.has_value();
  if ((join.node_rank >= 0) != is_static) {
    return concat("the job has --rdzv-backend ", is_static ? "static" : "c10d");
  }
  const auto identity = [](const Node& node) { return node.join.identity; };
  if (const auto old = std::ranges::find(nodes_, join.identity, identity); old != nodes_.end()) {
    if (old->id == kOwnNode) return "that is the coordinator's own identity";
    lose(old->id, "it lost its connection");
  }
  for (const Node& node : nodes_) {
    if (is_static && std::max(node.join.node_rank, 0) == join.node_rank) {
      return concat("--node-rank ", join.node_rank, " is taken by ", node.join.host);
    }
  }
  nodes_.push_back({.id = id, .join = join});
  std::erase(lost_hosts_, join.host);
  if (generations_ == 0 && join.generations > 0) launch_id_ = join.launch_id;
  generations_ = std::max(generations_, join.generations);
  restarts_ = std::max(restarts_, std::min(join.restarts, job_.max_restarts));
  if (phase_ != Phase::Running || current_.stopping) return std::nullopt;

  if (members() == own.max_nodes) {
    outbox_.emplace_back(id, Note{"the job has all its nodes; this one waits as a spare"});
  } else if (!member_list_ && current_.exits.empty()) {  // Otherwise the job is about to finish.
    tell_all(concat(join.host, " has joined; stopping the workers to take it in"));
    current_.growing = true;
    stop_all({.signal = SIGTERM});
  }
  return std::nullopt;
}

void Coordinator::receive(NodeId id, const Message& message, Time now) {
  const auto node = std::ranges::find(nodes_, id, &Node::id);
  if (node == nodes_.end() || phase_ == Phase::Finished) return;
  if (stack_reports_)
    stack_reports_->receive(id, message, member_list_ ? member_list_->ids_given() : world_size_,
                            now);
  if (const auto* exit = std::get_if<Exit>(&message); exit != nullptr && node->busy) {
    // Another node's text goes into messages, whose length is limited.
    Exit shortened = *exit;
    shortened.stderr_tail = last_lines(exit->stderr_tail);
    if (member_list_ && member_list_->survives(shortened)) return;
    note_fatal_failures();
    if (std::ssize(current_.exits) < (member_list_ ? member_list_->ids_given() : world_size_))
      note_exit(shortened);
  } else if (const auto* request = std::get_if<MemberRequest>(&message)) {
    if (member_list_ && node->busy) member_list_->receive(*request, now);
  } else if (std::holds_alternative<Idle>(message)) {
    node->busy = false;
  } else if (const auto* unreachable = std::get_if<Unreachable>(&message)) {
    if (id == kOwnNode) note_lost_node(unreachable->report);
  } else if (const auto* leaving = std::get_if<Leaving>(&message)) {
    if (member_list_ && node->rank && id != kOwnNode && leaving->signal == SIGTERM &&
        !current_.stopping) {
      node->leaving = SIGTERM;
      node->dismiss_at = now + kSignalsApart;
      return;
    }
    if (node->rank) return note_leaving(*node, leaving->signal);
    if (id == kOwnNode) {
      return finish({signal_code(leaving->signal),
                     concat(node->join.host, " got ", signal_name(leaving->signal), " while ",
                            "waiting for nodes; ", describe_nodes())});
    }
    outbox_.emplace_back(id, Finish{signal_code(leaving->signal)});
    lose(id, "it left");
  }
}

void Coordinator::note_exit(const Exit& exit) {
  auto& exits = current_.exits;
  const bool is_first = exit.rank == (member_list_ ? member_list_->first_id() : 0);
  const bool explains_all = job_.own_program && is_first && exit.code == kFailedCode &&
                            !find_blame(exit) && std::ranges::all_of(exits, is_wordless);
  exits.insert(explains_all ? exits.begin() : exits.end(), exit);
  if (exit.code == 0 || (exit.asked && !exit.frozen)) return;
  const auto blame = find_blame(exit);
  Stop order{.signal = SIGTERM, .failed = exit.code != kSavedCode};
  const bool all_agree = exit.code == kUsageCode || (!is_first && is_wordless(exit));
  if (exit.code == kSavedCode || (all_agree && job_.own_program)) {
    order.patience_ms = kAgreedPatienceMs;
  } else if (blame && blame->timed_out) {
    order.hung_rank = blame->rank.value_or(-1);
  } else if (blame) {
    order.patience_ms = kBlamedPatienceMs;
  }
  // Each order goes to every node, so thousands of failures must not each make one.
  const bool news = !current_.stopping || order.patience_ms < current_.patience_ms;
  if (news || (order.hung_rank >= 0 && !std::exchange(current_.hung_rank_named, true))) {
    stop_all(order);
  }
}

void Coordinator::note_fatal_failures() {
  if (!member_list_) return;
  const auto [exits, node] = member_list_->take_fatal_failures();
  current_.exits.insert(current_.exits.begin(), exits.begin(), exits.end());
  if (current_.lost_node.empty()) current_.lost_node = node;
}

void Coordinator::note_leaving(Node& node, int signal) {
  node.leaving = signal;
  if (current_.departure_signal != 0) return;
  current_.departure_signal = signal;
  current_.departure =
      concat("node ", *node.rank, " (", node.join.host, ") got ", signal_name(signal));
  current_.interrupted = !current_.stopping || current_.growing;
  stop_all({.signal = signal});
}

void Coordinator::lose(NodeId id, const std::string& how) {
  const auto found = std::ranges::find(nodes_, id, &Node::id);
  if (found == nodes_.end() || phase_ == Phase::Finished) return;
  const Node node = std::move(*found);
  nodes_.erase(found);
  if (!node.rank) return;
  lost_hosts_.push_back(node.join.host);
  if (stack_reports_) stack_reports_->lose(id);
  // Once a node's workers have ended, the generation can do without the node.
  if (!node.busy) return;
  const std::string report = concat("lost node ", *node.rank, " (", node.join.host, "): ", how);
  if (member_list_ && member_list_->survives_without(id, report)) return;
  note_lost_node(report);
}

void Coordinator::note_lost_node(const std::string& report) {
  note_fatal_failures();
  const bool failed_before = std::ranges::any_of(current_.exits, [](const Exit& exit) {
    return exit.code != 0 && !exit.asked && !find_blame(exit);
  });
  if (current_.lost_node.empty() && !failed_before) {
    current_.lost_node = report;
    current_.growing = false;
  }
  stop_all({.signal = SIGTERM, .failed = true});
}

void Coordinator::stop_all(const Stop& order) {
  current_.patience_ms =
      current_.stopping ? std::min(current_.patience_ms, order.patience_ms) : order.patience_ms;
  current_.stopping = true;
  if (member_list_) member_list_->wind_down();
  for (const Node& node : nodes_) {
    if (node.busy) outbox_.emplace_back(node.id, order);
  }
}

void Coordinator::decide(Time now) {
  if (stack_reports_) stack_reports_->decide(now);
  if (phase_ == Phase::Running && member_list_) {
    dismiss_nodes(now);
    take_in_nodes();
    member_list_->decide(now);
    note_fatal_failures();
    if (member_list_->is_over() && !current_.stopping)
      stop_all({.signal = SIGTERM, .patience_ms = kBlamedPatienceMs});
  }
  if (phase_ == Phase::Running && std::ranges::none_of(nodes_, &Node::busy)) end_generation(now);
  if (phase_ == Phase::Gathering) gather(now);
}

void Coordinator::dismiss_nodes(Time now) {
  for (Node& node : nodes_) {
    if (now < node.dismiss_at) continue;
    node.dismiss_at = kNever;
    node.dismissed = member_list_->dismiss(node.id);
    if (!node.dismissed) {
      note_leaving(node, node.leaving);
      continue;
    }
    tell_all(concat("node ", node.rank.value_or(0), " (", node.join.host,
                    ") got SIGTERM; the others go on without it"));
    outbox_.emplace_back(node.id, Stop{.signal = SIGTERM});
  }
  std::erase_if(nodes_, [&](const Node& node) {
    if (!node.dismissed || node.busy) return false;
    outbox_.emplace_back(node.id, Finish{signal_code(SIGTERM)});
    return true;
  });
}

void Coordinator::take_in_nodes() {
  for (Node& node : nodes_) {
    if (members() == job_.rendezvous.max_nodes || !member_list_->takes_joiners()) return;
    if (node.rank || member_list_->size() + node.join.workers > kMostMembers) continue;
    int rank = std::max(node.join.node_rank, 0);
    while (std::ranges::count(nodes_, std::optional(rank), &Node::rank) > 0) ++rank;
    node.rank = rank;
    node.busy = true;
    const int first = member_list_->add_node(node.id, node.join.workers, /*joining=*/true);
    tell_all(concat(node.join.host, " has joined; its workers start in the background"));
    outbox_.emplace_back(node.id, Start{.generation = generations_ - 1,
                                        .restarts = restarts_,
                                        .max_restarts = job_.max_restarts,
                                        .node_rank = rank,
                                        .nodes = std::max(members(), rank + 1),
                                        .first_rank = first,
                                        .world_size = member_list_->ids_given(),
                                        .first_role_rank = first,
                                        .role_size = member_list_->ids_given(),
                                        .master_addr = job_.rendezvous.local_addr,
                                        .master_port = master_port_,
                                        .min_ranks = job_.min_ranks,
                                        .joining = true,
                                        .launch_id = launch_id_});
  }
}

Outbox Coordinator::take_outbox() {
  Outbox addressed;
  for (auto& [id, message] : std::exchange(outbox_, {})) {
    if (id != kAllNodes) {
      addressed.emplace_back(id, std::move(message));
      continue;
    }
    for (const Node& node : nodes_) addressed.emplace_back(node.id, message);
  }
  return addressed;
}

Time Coordinator::deadline() const {
  if (phase_ == Phase::Running && member_list_) {
    Time first = member_list_->deadline();
    for (const Node& node : nodes_) first = std::min(first, node.dismiss_at);
    return first;
  }
  if (phase_ != Phase::Gathering) return kNever;
  return std::min({gathering_since_ + job_.rendezvous.join_timeout, last_call_ends_, reminder_at_});
}

void Coordinator::gather(Time now) {
  const Rendezvous& rendezvous = job_.rendezvous;
  const bool timed_out = now >= gathering_since_ + rendezvous.join_timeout;
  const int workers = workers_present();
  if (job_.min_ranks > 0 && workers > kMostMembers) {
    return finish({kUsageCode, concat("--min-ranks serves at most ", kMostMembers, " ranks")});
  }
  if (std::ssize(nodes_) >= rendezvous.max_nodes && workers < job_.min_ranks) {
    return finish({kUsageCode, concat("--min-ranks ", job_.min_ranks, " is more than the job's ",
                                      counted(workers, "worker"))});
  }
  if (std::ssize(nodes_) >= rendezvous.min_nodes && workers >= job_.min_ranks) {
    // A job that has been running does not wait for more nodes: they can join later.
    last_call_ends_ = std::min(last_call_ends_, world_size_ > 0 ? now : now + rendezvous.last_call);
    if (std::ssize(nodes_) >= rendezvous.max_nodes || now >= last_call_ends_ || timed_out) {
      return start_generation();
    }
  } else {
    last_call_ends_ = kNever;
  }
  if (timed_out) {
    finish({1, concat("gave up waiting for nodes after ", in_seconds(rendezvous.join_timeout),
                      " s; ", describe_nodes())});
  } else if (now >= reminder_at_) {
    tell_all("waiting for nodes; " + describe_nodes());
    reminder_at_ = now + kReminderInterval;
  }
}

int Coordinator::workers_present() const {
  int workers = 0;
  for (int index = 0; index < std::ssize(nodes_) && index < job_.rendezvous.max_nodes; ++index)
    workers += nodes_[index].join.workers;
  return workers;
}

void Coordinator::start_generation() {
  if (job_.min_ranks > 0) member_list_.emplace(job_, restarts_, outbox_);
  const auto node_rank = [](const Node& node) { return node.join.node_rank; };
  std::ranges::stable_sort(nodes_, {}, node_rank);
  const int count = std::min(static_cast<int>(nodes_.size()), job_.rendezvous.max_nodes);
  std::map<std::string, int> role_sizes;
  std::vector<Start> starts;
  world_size_ = 0;
  for (int rank = 0; rank < count; ++rank) {
    const Join& join = nodes_[rank].join;
    starts.push_back({.generation = generations_,
                      .restarts = restarts_,
                      .max_restarts = job_.max_restarts,
                      .node_rank = rank,
                      .nodes = count,
                      .first_rank = world_size_,
                      .first_role_rank = role_sizes[join.role],
                      .master_addr = job_.rendezvous.local_addr,
                      .master_port = master_port_,
                      .min_ranks = job_.min_ranks,
                      .launch_id = launch_id_});
    if (member_list_) member_list_->add_node(nodes_[rank].id, join.workers, /*joining=*/false);
    world_size_ += join.workers;
    role_sizes[join.role] += join.workers;
  }
  if (job_.rendezvous.min_nodes < job_.rendezvous.max_nodes) {
    tell_all(concat("starting ", counted(world_size_, "worker"), " on ", counted(count, "node")));
  }
  for (Start& start : starts) {
    Node& node = nodes_[start.node_rank];
    node.rank = start.node_rank;
    node.busy = true;
    start.world_size = world_size_;
    start.role_size = role_sizes[node.join.role];
    outbox_.emplace_back(node.id, start);
  }
  ++generations_;
  current_ = {};
  stack_reports_.emplace(outbox_);
  lost_hosts_.clear();
  phase_ = Phase::Running;
}

Finish Coordinator::verdict() const {
  if (!current_.lost_node.empty()) return {1, current_.lost_node};
  const bool several = job_.rendezvous.max_nodes > 1;
  const std::string departure = several ? current_.departure : "";
  const auto cause = find_cause(current_.exits, current_.interrupted);
  if (!cause && member_list_ && member_list_->shortfall()) return *member_list_->shortfall();
  if (!cause) return {0, departure};
  const int code = cause->code();
  const int signal = current_.departure_signal;
  // Workers that do not catch SIGHUP have had SIGTERM in its place.
  const bool as_asked =
      code == signal_code(signal) || (signal == SIGHUP && code == signal_code(SIGTERM));
  if (current_.interrupted && as_asked) return {signal_code(signal), departure};
  if (code == kSavedCode) return {code, departure};
  if (code == kUsageCode && job_.own_program && !several) return {code};
  return {code, describe(*cause)};
}

bool Coordinator::is_final() const {
  if (!member_list_) return false;
  if (member_list_->shortfall()) return true;
  const auto cause = find_cause(current_.exits, current_.interrupted);
  return member_list_->blames_program() && current_.lost_node.empty() && cause &&
         !cause->reporter && classify(cause->culprit) != Ending::Lost;
}

void Coordinator::end_generation(Time now) {
  if (stack_reports_) stack_reports_->finish();
  stack_reports_.reset();
  Finish result = verdict();
  const auto& exits = current_.exits;
  const bool completed = result.code == 0 && std::ranges::none_of(exits, &Exit::asked);
  if (completed || nodes_.front().leaving != 0) return finish(result);

  const int staying = static_cast<int>(std::ranges::count(nodes_, 0, &Node::leaving));
  const bool departed = current_.departure_signal != 0;
  if (departed && staying < job_.rendezvous.min_nodes) return finish(result);
  if (!current_.growing || departed) {
    const bool final_code = result.code == kUsageCode || result.code == kSavedCode || is_final();
    if ((final_code && !departed) || restarts_ >= job_.max_restarts) return finish(result);
    ++restarts_;
    if (!result.report.empty()) tell_all(result.report);
    tell_all(concat("restart ", restarts_, " of ", job_.max_restarts));
  }
  result.report.clear();
  for (Node& node : nodes_) {
    node.rank.reset();
    if (node.leaving != 0) outbox_.emplace_back(node.id, result);
  }
  std::erase_if(nodes_, [](const Node& node) { return node.leaving != 0; });
  member_list_.reset();
  phase_ = Phase::Gathering;
  gathering_since_ = now;
  reminder_at_ = now + kFirstReminder;
  last_call_ends_ = kNever;
}

void Coordinator::finish(const Finish& verdict) {
  for (const Node& node : nodes_) outbox_.emplace_back(node.id, verdict);
  phase_ = Phase::Finished;
}

void Coordinator::tell_all(const std::string& text) {
  for (const Node& node : nodes_) outbox_.emplace_back(node.id, Note{text});
}

std::string Coordinator::describe_nodes() const {
  const Rendezvous& rendezvous = job_.rendezvous;
  Words present;
  std::vector<bool> taken(rendezvous.max_nodes);
  for (const Node& node : nodes_) {
    const int rank = node.join.node_rank;
    present.push_back(rank < 0 ? node.join.host : concat("node ", rank, " (", node.join.host, ')'));
    if (rank >= 0) taken[rank] = true;
  }
  Words missing;
  for (int rank = 0; rendezvous.node_rank && rank < rendezvous.max_nodes; ++rank) {
    if (!taken[rank]) missing.push_back(concat("node ", rank));
  }
  const int lacking = rendezvous.min_nodes - static_cast<int>(nodes_.size());
  if (missing.empty() && lacking > 0) missing.push_back(counted(lacking, "node"));
  std::string text = "here: " + abridge(present);
  if (missing.empty() && workers_present() < job_.min_ranks)
    missing.push_back(counted(job_.min_ranks - workers_present(), "worker") + " for --min-ranks");
  if (!missing.empty()) text += "; missing: " + abridge(missing);
  if (!lost_hosts_.empty()) text += "; lost: " + abridge(lost_hosts_);
  return text;
}

int Coordinator::members() const {
  return static_cast<int>(
      std::ranges::count_if(nodes_, [](const Node& node) { return node.rank.has_value(); }));
}

}  // namespace allstep::launcher
