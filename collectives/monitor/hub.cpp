#include "collectives/monitor/hub.h"

#include <algorithm>

namespace allstep::detail::monitor {
namespace {

/// How long the table of a mismatch waits for the rows of slower ranks.
constexpr int kTableTicks = 5;

Seconds now() { return Clock::now().time_since_epoch(); }

}  // namespace

Hub::Hub(const std::string& host, int size, std::string key)
    : size_(size),
      guests_(std::move(key), size),
      ranks_(size),
      server_(size),
      port_(server_.listen({host, 0})),
      thread_([this] { run(); }) {}

Hub::~Hub() {
  closing_ = true;
  wakeup_.notify();
}

void Hub::run() {
  Seconds next_status = now();
  for (bool last = false; !last;) {
    last = closing_;  // One more turn passes on rank 0's own departure.
    server_.serve(last ? Seconds(0) : next_status - now(), wakeup_,
                  [&](auto& client) { read_from(client); });
    report_mismatch(/*at_once=*/last);
    if (now() < next_status) continue;
    report_status();
    next_status = now() + tick(size_);
  }
}

void Hub::read_from(net::Server::Client& client) {
  take_messages(client.socket, [&](Kind kind, wire::Reader& fields) {
    if (client.id < 0) return kind == Kind::Hello ? admit(client, fields) : client.socket.close();
    Rank& rank = ranks_[client.id];
    rank.heard = Clock::now();
    if (kind == Kind::Call) record(client.id, fields.rest());
    if (kind == Kind::ExtendDeadline)
      rank.extended_until = now() + Seconds(fields.number<double>());
    if (kind == Kind::Awaited) tell_awaited(fields);
    if (kind == Kind::Departure) {
      Departure departure = Departure::read(fields);
      departure.rank = client.id;
      record_departure(departure);
    }
  });
  if (client.id >= 0 && !client.socket.open())
    record_departure({client.id, Departure::Cause::Died});
}

void Hub::admit(net::Server::Client& client, wire::Reader& hello) {
  const std::optional<int> rank = guests_.admit(hello);
  if (!rank) return client.socket.close();
  client.id = *rank;
  ranks_[*rank] = {.joined = true, .process = Process::read(hello)};
  client.socket.send(message(Kind::Welcome, Process::self().pack()));
  if (std::ranges::all_of(ranks_, &Rank::joined)) server_.stop_listening();
}

void Hub::tell_awaited(wire::Reader& ranks) {
  while (ranks.more()) {
    const int rank = ranks.number<int>();
    const auto client = std::ranges::find(server_.clients(), rank, &net::Server::Client::id);
    if (rank >= 0 && client != server_.clients().end()) client->socket.send(message(Kind::Awaited));
  }
}

void Hub::record(int rank, std::string_view call) {
  ranks_[rank].extended_until = Seconds(0);
  const std::size_t index = ranks_[rank].started++ - agreed_;
  if (mismatch_reported_) return;
  const std::uint64_t signature = signature_of_call(call);
  if (index == rows_.size()) rows_.push_back({std::vector<std::string>(size_), signature});
  Row& row = rows_[index];
  row.calls[rank] = call;
  ++row.count;
  if (signature != row.signature) {
    row.differs = true;
    if (!differing_since_) differing_since_ = Clock::now();
  }
  for (; !rows_.empty() && rows_.front().count == size_ && !rows_.front().differs; ++agreed_) {
    rows_.pop_front();
  }
}

void Hub::record_departure(const Departure& departure) {
  if (ranks_[departure.rank].departure) return;
  ranks_[departure.rank].departure = departure;
  // Whoever fails over a mismatch has been told of it, and whoever leaves in good order may wait.
  if (departure.cause != Departure::Cause::Left) report_mismatch(/*at_once=*/true);

  // Only the earliest departure can be what a collective waits for. Rank 0's explains the hub's.
  const bool earliest = !earliest_departure_ || departure.ended < *earliest_departure_;
  if (earliest) earliest_departure_ = departure.ended;
  if (earliest || departure.rank == 0) send_to_all(Kind::Departure, departure.pack());

  if (!std::ranges::all_of(ranks_, [](auto& rank) { return rank.departure.has_value(); })) return;
  report_mismatch(/*at_once=*/true);
  const bool orderly = std::ranges::all_of(ranks_, [&](const Rank& rank) {
    return rank.departure->cause == Departure::Cause::Left && rank.started == agreed_ &&
           rank.departure->ended == agreed_;
  });
  send_to_all(Kind::AllGone, wire::pack(orderly));
}

void Hub::report_mismatch(bool at_once) {
  if (!differing_since_ || mismatch_reported_) return;
  const auto row = std::ranges::find_if(rows_, &Row::differs);
  const bool overdue = Clock::now() - *differing_since_ > kTableTicks * tick(size_);
  if (row->count < size_ && !at_once && !overdue) return;
  std::string table = wire::pack(std::uint64_t{agreed_ + (row - rows_.begin()) + 1});
  for (auto first = row->calls.begin(); first != row->calls.end();) {
    const auto end =
        std::find_if(first, row->calls.end(), [&](auto& next) { return next != *first; });
    const MismatchError::RankCall call = describe_call(*first);
    table += wire::pack(static_cast<int>(end - first), call.description, call.in_model);
    first = end;
  }
  send_to_all(Kind::Mismatch, table);
  mismatch_reported_ = true;
}

void Hub::report_status() {
  const std::uint64_t furthest = std::ranges::max_element(ranks_, {}, &Rank::started)->started;
  std::vector<LateRank> late_ranks;
  for (int index = 0; index < size_; ++index) {
    const Rank& rank = ranks_[index];
    if (rank.departure) continue;
    const LateRank late{index, rank.started, Clock::now() - rank.heard > kSilentTicks * tick(size_),
                        std::max((rank.extended_until - now()).count(), 0.0)};
    if (late.silent && rank.process.has_ended()) {
      record_departure({index, Departure::Cause::Died});
    } else if (late.silent || late.started < furthest || late.extended_for > 0) {
      late_ranks.push_back(late);
    }
  }
  std::string fields;
  for (const LateRank& late : worth_reporting(std::move(late_ranks))) fields += late.pack();
  const std::string status = message(Kind::Status, fields);
  for (auto& client : server_.clients()) {
    // News would pile up without end for a rank that is stopped.
    if (client.id >= 0 && !client.socket.congested()) client.socket.send(status);
  }
}

void Hub::send_to_all(Kind kind, std::string_view fields) {
  const std::string bytes = message(kind, fields);
  for (auto& client : server_.clients()) {
    if (client.id >= 0) client.socket.send(bytes);
  }
}

}  // namespace allstep::detail::monitor
