#include "collectives/diagnosis.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

#include "collectives/stacks/reporter.h"
#include "common/stack_protocol.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

std::string waiting(int rank, const std::vector<int>& late, Seconds waited,
                    const std::string& call) {
  return concat("rank ", rank, " has waited ", std::round(waited.count() * 10) / 10, " s for ",
                name_ranks(late), " in ", call);
}

}  // namespace

MismatchError mismatch_error(std::vector<MismatchError::RankCall> calls) {
  std::vector<std::pair<std::string, std::vector<int>>> rows;
  for (const MismatchError::RankCall& call : calls) {
    auto row = std::ranges::find(rows, call.description, &decltype(rows)::value_type::first);
    if (row == rows.end()) row = rows.insert(row, {call.description, {}});
    row->second.push_back(call.rank);
  }
  std::string table = "the ranks called different collectives:";
  for (const auto& [call, ranks] : rows) {
    table += concat("\n  ", name_ranks(ranks), ": ", call.empty() ? "not there yet" : call);
  }
  return MismatchError{table, std::move(calls)};
}

PeerError died_error(int rank, int peer, const std::string& call) {
  return {peer, concat("rank ", peer, " died while rank ", rank, " waited for it in ", call),
          PeerError::Cause::Died};
}

PeerError left_error(int rank, int peer, const std::string& call) {
  return {peer,
          concat("rank ", peer, " left the group while rank ", rank, " waited for it in ", call),
          PeerError::Cause::Left};
}

PeerError gave_up_error(int rank, int peer, int culprit, PeerError::Cause cause,
                        const std::string& call) {
  return {culprit,
          concat("rank ", peer, " gave up waiting for rank ", culprit, ", so rank ", rank,
                 " cannot end ", call),
          cause};
}

PeerError timeout_error(int rank, const std::vector<int>& late, Seconds waited,
                        const std::string& call) {
  StatusChannel().send(LateRanksReport{late, /*timed_out=*/true}.as_report());
  return {late.at(0),
          concat("timeout: ", waiting(rank, late, waited, call),
                 "; if that is no fault, raise ALLSTEP_TIMEOUT or call "
                 "extend_timeout() on the slow rank"),
          PeerError::Cause::TimedOut};
}

void warn_late(int rank, const std::vector<int>& late, Seconds waited, const std::string& call) {
  warn(waiting(rank, late, waited, call));
  StatusChannel().send(LateRanksReport{late}.as_report());
}

void report_blame(const StatusChannel& launcher, const PeerError& error) {
  constexpr std::array kReasons{BlameReason::Failed, BlameReason::Died, BlameReason::Left,
                                BlameReason::TimedOut};
  launcher.blame(error.rank(), kReasons.at(static_cast<std::size_t>(error.cause())));
}

bool check_deadline(Deadline& deadline, int rank, const std::vector<int>& late,
                    const std::string& activity, Seconds counted) {
  stacks::note_progress();
  bool has_warned = false;
  deadline.check(
      [&](Seconds waited) {
        warn_late(rank, late, waited, activity);
        has_warned = true;
      },
      [&](Seconds waited) { throw timeout_error(rank, late, waited, activity); }, counted);
  return has_warned;
}

void warn(const std::string& message) {
  std::fputs(concat("allstep: warning: ", message, '\n').c_str(), stderr);
}

}  // namespace allstep::detail
