#pragma once

#include <string>
#include <vector>

#include "collectives/communicator.h"

// What every backend says when a collective cannot end. `call` is a Collective::describe(), and
// ranks are given as job-wide ids.
namespace allstep::detail {

MismatchError mismatch_error(std::vector<MismatchError::RankCall> calls);

PeerError died_error(int rank, int peer, const std::string& call);
PeerError left_error(int rank, int peer, const std::string& call);
PeerError timeout_error(int rank, const std::vector<int>& late, Seconds waited,
                        const std::string& call);

/// Writes one line to standard error.
void warn_late(int rank, const std::vector<int>& late, Seconds waited, const std::string& call);
void warn(const std::string& message);

}  // namespace allstep::detail
