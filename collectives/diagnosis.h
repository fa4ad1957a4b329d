#pragma once

#include <string>
#include <vector>

#include "collectives/communicator.h"
#include "common/deadline.h"
#include "common/status_channel.h"

// What every backend says when a collective cannot end. `call` is a Collective::describe(), and
// ranks are given as job-wide ids.
namespace allstep::detail {

MismatchError mismatch_error(std::vector<MismatchError::RankCall> calls);

PeerError died_error(int rank, int peer, const std::string& call);
PeerError left_error(int rank, int peer, const std::string& call);
/// `peer` has stopped because of `culprit`.
PeerError gave_up_error(int rank, int peer, int culprit, PeerError::Cause cause,
                        const std::string& call);
/// This and warn_late() also have the launcher show the stacks of the `late` ranks.
PeerError timeout_error(int rank, const std::vector<int>& late, Seconds waited,
                        const std::string& call);

/// Writes one line to standard error.
void warn_late(int rank, const std::vector<int>& late, Seconds waited, const std::string& call);
void warn(const std::string& message);

/// Tells the launcher whom this process blames, now that `error` has ended its group.
void report_blame(const StatusChannel& launcher, const PeerError& error);

/// Applies `deadline` to a wait for the `late` ranks in `activity`. Returns whether it has warned.
bool check_deadline(Deadline& deadline, int rank, const std::vector<int>& late,
                    const std::string& activity, Seconds counted = Seconds::max());

}  // namespace allstep::detail
