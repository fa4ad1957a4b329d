#include "collectives/monitor/monitor.h"

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "collectives/stacks/reporter.h"
#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

using monitor::Departure;
using monitor::Kind;
using monitor::LateRank;
using monitor::message;

/// A process that exits without closing its group looks dead, though it may have done its part.
constexpr Seconds kGraceAfterDeath{0.2};
constexpr Seconds kWaitForCause{0.7};
constexpr Seconds kWaitToSend{1};
constexpr Seconds kWaitForWelcome{20};

Seconds now() { return Monitor::Clock::now().time_since_epoch(); }

PeerError departure_error(const Members& members, const Departure& gone, const std::string& call) {
  const int rank = members.id();
  const int peer = members.id_of(gone.rank);
  if (gone.cause == Departure::Cause::Left) return left_error(rank, peer, call);
  if (gone.cause == Departure::Cause::Died) return died_error(rank, peer, call);
  if (gone.culprit != peer)
    return gave_up_error(rank, peer, gone.culprit, gone.culprit_cause, call);
  return {peer, concat("rank ", peer, " failed (", gone.reason, "), so rank ", rank, " cannot end ",
                       call)};
}

std::string stuck(int rank, Seconds waited, const std::string& call) {
  return concat("rank ", rank, " has waited ", std::round(waited.count() * 10) / 10, " s in ", call,
                ", though no rank is known to be late: suspect the network, or a GPU that is stuck "
                "in earlier work");
}

/// For a failure that no other rank is known to have caused. A new group may well get round it.
[[noreturn]] void throw_unexplained(const Members& members, const std::string& message) {
  if (members.can_regroup()) throw PeerError(members.id(), message);
  throw Error(message);
}

}  // namespace

Monitor::Monitor(const Members& members, Store& store, const std::string& key)
    : members_(members), rank_(members.rank()), size_(members.size()) {
  if (size_ == 1) return;
  connect(store, key);
  connected_ = true;
  thread_ = std::jthread([this] { run(); });
}

Monitor::~Monitor() {
  leave(Seconds(0));
  const std::lock_guard lock(mutex_);
  closing_ = true;
  wakeup_.notify();
}

void Monitor::connect(Store& store, const std::string& key) {
  hosts_ = exchange_values(store, rank_, size_, key + "/host", host_identity());
  if (rank_ == 0) {
    const bool one_host = std::ranges::count(hosts_, hosts_[0]) == size_;
    const std::string local = one_host ? "@allstep-" + random_token() : "127.0.0.1";
    const std::string token = random_token();
    hub_.emplace(one_host ? local : "", size_, store.secret() + token);
    std::string invitation = wire::pack(token, hub_->port(), local);
    if (!one_host) {
      for (const std::string& address : net::interface_addresses())
        wire::append(invitation, address);
    }
    store.set(key + "/hub", invitation);
  }

  const std::string invitation = store.get(key + "/hub", 0);
  wire::Reader in(invitation);
  const std::string ticket = GuestList::ticket(store.secret() + in.text(), rank_);
  const int port = in.number<int>();
  std::vector addresses{in.text()};
  if (hosts_[rank_] != hosts_[0]) {
    addresses.clear();
    while (in.more()) addresses.push_back(in.text());
  }
  // Some of a host's addresses lead nowhere, so each gets a short try before any gets a long one.
  const auto answers_within = [&](double seconds) {
    const Seconds limit = Seconds(seconds);
    return std::ranges::any_of(addresses,
                               [&](auto& host) { return try_hub_at(host, port, ticket, limit); });
  };
  const bool reached = answers_within(0.3) || answers_within(5);
  const std::string problem =
      reached ? ""
              : concat("rank ", members_.id(), " on ", host_name(), " cannot reach rank ",
                       members_.id_of(0), " on TCP port ", port, " at ", join(addresses),
                       "; the hosts must accept each other's connections, and have the same "
                       "ALLSTEP_SECRET");
  const auto problems = exchange_values(store, rank_, size_, key + "/reached", problem);
  if (!reached) throw_unexplained(members_, problem);
  for (int peer = 0; peer < size_; ++peer) {
    if (!problems[peer].empty()) throw PeerError(members_.id_of(peer), problems[peer]);
  }
}

bool Monitor::try_hub_at(const std::string& host, int port, const std::string& ticket,
                         Seconds limit) {
  socket_ = net::Socket::connect(host, port, limit);
  socket_.send(message(Kind::Hello, ticket + monitor::Process::self().pack()));
  // The hub admits a rank once, so hanging up on a slow welcome would be for good.
  bool welcome = false;
  for (Deadline deadline(kWaitForWelcome); socket_.open() && !welcome && !deadline.has_passed();) {
    socket_.wait(monitor::tick(size_));
    monitor::take_messages(socket_, [&](Kind kind, wire::Reader& fields) {
      if (welcome) return handle_message(kind, fields);
      if (kind != Kind::Welcome) return socket_.close();
      hub_process_ = monitor::Process::read(fields);
      welcome = true;
    });
  }
  if (welcome && hosts_[rank_] != hosts_[0]) {
    own_address_ = net::local_address(socket_.interest().fd).host();
    hub_address_ = host;
  }
  return welcome;
}

void Monitor::run() {
  const Seconds tick = monitor::tick(size_);
  Seconds next_heartbeat = now();
  std::unique_lock lock(mutex_);
  while (socket_.open()) {
    std::string outgoing = std::exchange(outgoing_, {});
    const bool closing = closing_;
    const bool silent = hub_is_silent();
    lock.unlock();
    if (outgoing.empty() && now() >= next_heartbeat) outgoing = message(Kind::Heartbeat);
    if (!outgoing.empty()) next_heartbeat = now() + tick;
    socket_.send(outgoing);
    if (closing) break;
    socket_.wait(next_heartbeat - now(), &wakeup_);
    if (silent && socket_.inbox().empty() && hub_process_.has_ended()) socket_.close();
    lock.lock();
    monitor::take_messages(socket_,
                           [&](Kind kind, wire::Reader& fields) { handle_message(kind, fields); });
    changed_.notify_all();
  }
  if (lock.owns_lock()) {
    connected_ = false;
    if (std::ranges::none_of(departures_,
                             [](const KnownDeparture& gone) { return gone.departure.rank == 0; })) {
      departures_.push_back({{0, Departure::Cause::Died}});
    }
    return;
  }
  for (const Stopwatch stopwatch;
       socket_.open() && socket_.congested() && stopwatch.waited() < kWaitToSend;) {
    socket_.wait(tick);
  }
}

void Monitor::handle_message(Kind kind, wire::Reader& fields) {
  heard_ = Clock::now();
  if (kind == Kind::Status) {
    late_ranks_.clear();
    // When an extension ends early, the deadline runs from that moment.
    extended_until_ = std::min(extended_until_, now());
    while (fields.more()) {
      const LateRank& late = late_ranks_.emplace_back(LateRank::read(fields));
      if (late.extended_for <= 0 || late.rank == rank_) continue;
      extended_until_ = std::max(extended_until_, now() + Seconds(late.extended_for));
    }
  } else if (kind == Kind::Departure) {
    departures_.push_back({Departure::read(fields)});
  } else if (kind == Kind::Mismatch) {
    mismatch_at_ = fields.number<std::uint64_t>();
    for (int peer = 0; fields.more();) {
      const int end = peer + std::min(fields.number<int>(), size_ - peer);
      const std::string description = fields.text();
      const bool in_model = fields.number<std::uint8_t>() != 0;
      for (; peer < end; ++peer) {
        mismatched_calls_.push_back({members_.id_of(peer), description, in_model});
      }
    }
  } else if (kind == Kind::Awaited) {
    stacks::note_awaited();
  } else if (kind == Kind::AllGone) {
    all_left_in_order_ = fields.number<std::uint8_t>() != 0;
  }
}

void Monitor::started(const Collective& collective) {
  if (size_ == 1) return;
  const std::lock_guard lock(mutex_);
  if (connected_ && !departed_) monitor::append_call(outgoing_, collective);
}

void Monitor::extend_deadline(Seconds extra) {
  const std::lock_guard lock(mutex_);
  if (!connected_) return;
  outgoing_ += message(Kind::ExtendDeadline, wire::pack(extra.count()));
  wakeup_.notify();
}

bool Monitor::hub_is_silent() const {
  return connected_ && Clock::now() - heard_ > monitor::kSilentTicks * monitor::tick(size_);
}

void Monitor::throw_if_impossible(const Wait& wait, Seconds grace) const {
  members_.check_alarm();
  const auto gone = std::ranges::find_if(departures_, [&](const KnownDeparture& each) {
    return each.departure.ended < wait.sequence && each.counts(grace);
  });
  if (mismatch_at_ && (*mismatch_at_ <= wait.sequence || gone != departures_.end())) {
    throw mismatch_error(mismatched_calls_);
  }
  if (gone == departures_.end()) return;
  // A rank that gave up on a dead one may say so before the grace is over.
  const auto death = std::ranges::find_if(departures_, [&](const KnownDeparture& each) {
    return each.departure.cause == Departure::Cause::Died &&
           gone->departure.cause == Departure::Cause::Failed &&
           members_.id_of(each.departure.rank) == gone->departure.culprit;
  });
  throw departure_error(members_, (death != departures_.end() ? death : gone)->departure,
                        wait.describe());
}

std::vector<int> Monitor::late_ranks(std::uint64_t sequence) const {
  if (hub_is_silent() && rank_ != 0) return {0};
  // A silent rank holds others up in earlier collectives, which does not make those the cause.
  std::vector<int> silent;
  std::vector<int> behind;
  for (const LateRank& late : late_ranks_) {
    if (late.rank == rank_) continue;
    if (late.silent) silent.push_back(late.rank);
    if (late.started < sequence) behind.push_back(late.rank);
  }
  return silent.empty() ? behind : silent;
}

void Monitor::check(Wait& wait) {
  const std::lock_guard lock(mutex_);
  throw_if_impossible(wait, kGraceAfterDeath);
  stacks::note_progress();
  const int id = members_.id();
  const auto call_of = [&](std::vector<int>& late) {
    if (late.size() <= monitor::kMostNamed) return wait.describe();
    late.resize(monitor::kMostNamed);
    return wait.describe() + " (and more ranks are late)";
  };
  wait.deadline.check(
      [&](Seconds waited) {
        std::vector<int> late = late_ranks(wait.sequence);
        const std::string call = call_of(late);
        if (late.empty()) return warn(stuck(id, waited, call));
        warn_late(id, members_.ids_of(late), waited, call);
        std::string named;
        for (const int rank : late) wire::append(named, rank);
        if (connected_) outgoing_ += message(Kind::Awaited, named);
      },
      [&](Seconds waited) {
        std::vector<int> late = late_ranks(wait.sequence);
        const std::string call = call_of(late);
        if (late.empty()) throw_unexplained(members_, "timeout: " + stuck(id, waited, call));
        throw timeout_error(id, members_.ids_of(late), waited, call);
      },
      now() - extended_until_);
}

std::uint64_t Monitor::last_possible() {
  const std::lock_guard lock(mutex_);
  std::uint64_t last = UINT64_MAX;
  for (const KnownDeparture& each : departures_) {
    if (each.counts(kGraceAfterDeath)) last = std::min(last, each.departure.ended);
  }
  return last;
}

void Monitor::check_agreement() {
  const std::lock_guard lock(mutex_);
  if (mismatch_at_) throw mismatch_error(mismatched_calls_);
}

void Monitor::explain(const Wait& wait, const std::string& error) {
  std::unique_lock lock(mutex_);
  for (const Stopwatch stopwatch; stopwatch.waited() < kWaitForCause;) {
    throw_if_impossible(wait, Seconds(0));
    if (!connected_) break;
    changed_.wait_for(lock, monitor::tick(size_));
  }
  throw_unexplained(members_, concat("rank ", members_.id(), ": ", error, " in ", wait.describe()));
}

void Monitor::announce_failure(const std::exception_ptr& failure) {
  Departure departure{rank_,         Departure::Cause::Failed, ended_,
                      members_.id(), PeerError::Cause::Failed, "interrupted"};
  try {
    std::rethrow_exception(failure);
  } catch (const PeerError& error) {
    report_blame(launcher_, error);
    departure.culprit = error.rank();
    departure.culprit_cause = error.cause();
  } catch (const Error& error) {
    departure.reason = error.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): what an interrupt check throws is the caller's.
  }
  depart(departure);
}

void Monitor::depart(const Departure& departure) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(departed_, true)) return;
  outgoing_ += message(Kind::Departure, departure.pack());
  wakeup_.notify();
}

bool Monitor::leave(Seconds limit) {
  if (size_ == 1) return true;
  depart({rank_, Departure::Cause::Left, ended_});
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return all_left_in_order_ || !connected_; });
  return all_left_in_order_.value_or(false);
}

}  // namespace allstep::detail
