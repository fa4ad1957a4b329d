#include "collectives/monitor/monitor.h"

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "collectives/store_gather.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

using monitor::Departure;
using monitor::Kind;
using monitor::Laggard;
using monitor::message;

/// A process that exits without closing its group looks dead, though it may have done its part.
constexpr Seconds kGraceAfterDeath{0.2};
constexpr Seconds kWaitForCause{0.7};
constexpr Seconds kWaitToSend{1};
constexpr Seconds kWaitForWelcome{20};

Seconds now() { return Monitor::Clock::now().time_since_epoch(); }

PeerError loss_error(int rank, const Departure& gone, const std::string& call) {
  if (gone.cause == Departure::Cause::Left) return left_error(rank, gone.rank, call);
  if (gone.cause == Departure::Cause::Died) return died_error(rank, gone.rank, call);
  const std::string what = gone.culprit == gone.rank
                               ? concat(" failed (", gone.reason, ')')
                               : concat(" gave up waiting for rank ", gone.culprit);
  return {gone.culprit, concat("rank ", gone.rank, what, ", so rank ", rank, " cannot end ", call)};
}

std::string stuck(int rank, Seconds waited, const std::string& call) {
  return concat("rank ", rank, " has waited ", std::round(waited.count() * 10) / 10, " s in ", call,
                ", though no rank is known to be late: suspect the network, or a GPU that is stuck "
                "in earlier work");
}

}  // namespace

Monitor::Monitor(const Communicator& owner, Store& store, const std::string& key)
    : rank_(owner.rank()),
      size_(owner.size()),
      timeout_(owner.timeout()),
      patience_(owner.patience()) {
  if (size_ == 1) return;
  connect(store, key);
  connected_ = true;
  thread_ = std::jthread([this] { run(); });
}

Monitor::~Monitor() {
  leave(Seconds(0));
  const std::lock_guard lock(mutex_);
  closing_ = true;
  bell_.ring();
}

void Monitor::connect(Store& store, const std::string& key) {
  const auto hosts = exchange_values(store, rank_, size_, key + "/host", host_identity());
  if (rank_ == 0) {
    const bool one_host = std::ranges::count(hosts, hosts[0]) == size_;
    const std::string local = one_host ? "@allstep-" + random_token() : "127.0.0.1";
    const std::string token = random_token();
    hub_.emplace(one_host ? local : "", size_, token);
    std::string card = wire::pack(token, hub_->port(), local);
    if (!one_host) {
      for (const std::string& address : net::interface_addresses()) wire::append(card, address);
    }
    store.set(key + "/hub", card);
  }

  const std::string card = store.get(key + "/hub", 0);
  wire::Reader in(card);
  const std::string token = in.text();
  const int port = in.number<int>();
  std::vector addresses{in.text()};
  if (hosts[rank_] != hosts[0]) {
    addresses.clear();
    while (in.more()) addresses.push_back(in.text());
  }
  // Some of a host's addresses lead nowhere, so each gets a short try before any gets a long one.
  const auto answers_within = [&](double seconds) {
    const Seconds limit = Seconds(seconds);
    return std::ranges::any_of(addresses,
                               [&](auto& host) { return knock(host, port, token, limit); });
  };
  const bool reached = answers_within(0.3) || answers_within(5);
  const std::string problem =
      reached
          ? ""
          : concat("rank ", rank_, " on ", host_name(), " cannot reach rank 0 on TCP port ", port,
                   " at ", join(addresses), "; the hosts must accept each other's connections");
  const auto problems = exchange_values(store, rank_, size_, key + "/reached", problem);
  if (!reached) throw Error(problem);
  for (int peer = 0; peer < size_; ++peer) {
    if (!problems[peer].empty()) throw PeerError(peer, problems[peer]);
  }
}

bool Monitor::knock(const std::string& host, int port, const std::string& token, Seconds limit) {
  link_ = net::Link::connect(host, port, limit);
  link_.send(message(Kind::Hello, wire::pack(token, rank_) + monitor::Process::self().pack()));
  // The hub admits a rank once, so hanging up on a slow welcome would be for good.
  bool welcome = false;
  for (const Stopwatch stopwatch;
       link_.open() && !welcome && stopwatch.waited() < kWaitForWelcome;) {
    link_.wait(kWaitForWelcome - stopwatch.waited());
    monitor::take_messages(link_, [&](Kind kind, wire::Reader& fields) {
      if (welcome) return hear(kind, fields);
      if (kind != Kind::Welcome) return link_.close();
      hub_process_ = monitor::Process::read(fields);
      welcome = true;
    });
  }
  return welcome;
}

void Monitor::run() {
  const Seconds tick = monitor::tick(size_);
  Seconds next_heartbeat = now();
  std::unique_lock lock(mutex_);
  while (link_.open()) {
    std::string outgoing = std::exchange(outgoing_, {});
    const bool closing = closing_;
    const bool silent = hub_is_silent();
    lock.unlock();
    if (outgoing.empty() && now() >= next_heartbeat) outgoing = message(Kind::Heartbeat);
    if (!outgoing.empty()) next_heartbeat = now() + tick;
    link_.send(outgoing);
    if (closing) break;
    link_.wait(next_heartbeat - now(), &bell_);
    if (silent && link_.inbox().empty() && hub_process_.has_ended()) link_.close();
    lock.lock();
    monitor::take_messages(link_, [&](Kind kind, wire::Reader& fields) { hear(kind, fields); });
    news_.notify_all();
  }
  if (lock.owns_lock()) {
    connected_ = false;
    if (std::ranges::none_of(losses_, [](const Loss& loss) { return loss.departure.rank == 0; })) {
      losses_.push_back({{0, Departure::Cause::Died}});
    }
    return;
  }
  for (const Stopwatch stopwatch;
       link_.open() && link_.congested() && stopwatch.waited() < kWaitToSend;) {
    link_.wait(tick);
  }
}

void Monitor::hear(Kind kind, wire::Reader& fields) {
  heard_ = Clock::now();
  if (kind == Kind::Status) {
    laggards_.clear();
    // When an excuse ends early, the deadline runs from that moment.
    excused_until_ = std::min(excused_until_, now());
    while (fields.more()) {
      const Laggard& laggard = laggards_.emplace_back(Laggard::read(fields));
      if (laggard.excused_for <= 0 || laggard.rank == rank_) continue;
      excused_until_ = std::max(excused_until_, now() + Seconds(laggard.excused_for));
    }
  } else if (kind == Kind::Departure) {
    losses_.push_back({Departure::read(fields)});
  } else if (kind == Kind::Mismatch) {
    mismatch_at_ = fields.number<std::uint64_t>();
    for (int peer = 0; peer < size_ && fields.more(); ++peer) {
      mismatched_calls_.push_back({peer, fields.text(), fields.number<std::uint8_t>() != 0});
    }
  } else if (kind == Kind::AllGone) {
    all_left_in_order_ = fields.number<std::uint8_t>() != 0;
  }
}

void Monitor::started(const Collective& collective) {
  if (size_ == 1) return;
  const std::string bytes = message(Kind::Call, monitor::pack_call(collective));
  const std::lock_guard lock(mutex_);
  if (connected_ && !departed_) outgoing_ += bytes;
}

void Monitor::excuse(Seconds extra) {
  const std::lock_guard lock(mutex_);
  if (!connected_) return;
  outgoing_ += message(Kind::Excuse, wire::pack(extra.count()));
  bell_.ring();
}

bool Monitor::hub_is_silent() const {
  return connected_ && Clock::now() - heard_ > monitor::kSilentTicks * monitor::tick(size_);
}

void Monitor::throw_if_doomed(const Wait& wait, Seconds grace) const {
  const auto loss = std::ranges::find_if(losses_, [&](const Loss& each) {
    return each.departure.ended < wait.sequence &&
           (each.departure.cause != Departure::Cause::Died || Clock::now() - each.learnt >= grace);
  });
  if (mismatch_at_ && (*mismatch_at_ <= wait.sequence || loss != losses_.end())) {
    throw mismatch_error(mismatched_calls_);
  }
  if (loss == losses_.end()) return;
  // A rank that gave up on a dead one may say so before the grace is over.
  const auto death = std::ranges::find_if(losses_, [&](const Loss& each) {
    return each.departure.cause == Departure::Cause::Died &&
           loss->departure.cause == Departure::Cause::Failed &&
           each.departure.rank == loss->departure.culprit;
  });
  throw loss_error(rank_, (death != losses_.end() ? death : loss)->departure, wait.describe());
}

std::vector<int> Monitor::late_ranks(std::uint64_t sequence) const {
  if (hub_is_silent() && rank_ != 0) return {0};
  // A silent rank holds others up in earlier collectives, which does not make those the cause.
  std::vector<int> silent;
  std::vector<int> behind;
  for (const Laggard& laggard : laggards_) {
    if (laggard.rank == rank_) continue;
    if (laggard.silent) silent.push_back(laggard.rank);
    if (laggard.started < sequence) behind.push_back(laggard.rank);
  }
  return silent.empty() ? behind : silent;
}

void Monitor::check(Wait& wait) {
  const std::lock_guard lock(mutex_);
  throw_if_doomed(wait, kGraceAfterDeath);
  const Seconds waited = Clock::now() - wait.since;
  const Seconds counted = std::min(waited, now() - excused_until_);
  if (counted <= timeout_ && (counted <= patience_ || std::exchange(wait.warned, true))) return;

  const std::vector<int> late = late_ranks(wait.sequence);
  if (counted > timeout_) {
    if (late.empty()) throw Error("timeout: " + stuck(rank_, waited, wait.describe()));
    throw timeout_error(rank_, late, waited, wait.describe());
  }
  if (late.empty()) return warn(stuck(rank_, waited, wait.describe()));
  warn_late(rank_, late, waited, wait.describe());
}

void Monitor::check_agreement() {
  const std::lock_guard lock(mutex_);
  if (mismatch_at_) throw mismatch_error(mismatched_calls_);
}

void Monitor::explain(const Wait& wait, const std::string& error) {
  std::unique_lock lock(mutex_);
  for (const Stopwatch stopwatch; stopwatch.waited() < kWaitForCause;) {
    throw_if_doomed(wait, Seconds(0));
    if (!connected_) break;
    news_.wait_for(lock, monitor::tick(size_));
  }
  throw Error(concat("rank ", rank_, ": ", error, " in ", wait.describe()));
}

void Monitor::give_up(const std::exception_ptr& failure) {
  Departure departure{rank_, Departure::Cause::Failed, ended_, rank_, "interrupted"};
  try {
    std::rethrow_exception(failure);
  } catch (const PeerError& error) {
    departure.culprit = error.rank();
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
  bell_.ring();
}

bool Monitor::leave(Seconds limit) {
  if (size_ == 1) return true;
  depart({rank_, Departure::Cause::Left, ended_});
  std::unique_lock lock(mutex_);
  news_.wait_for(lock, limit, [&] { return all_left_in_order_ || !connected_; });
  return all_left_in_order_.value_or(false);
}

}  // namespace allstep::detail
