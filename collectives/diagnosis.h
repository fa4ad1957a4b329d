#pragma once

#include <string>
#include <vector>

#include "collectives/communicator.h"

// What every backend says when a collective cannot end. `call` is a Collective::describe().
namespace allstep::detail {

/// `calls` has each rank's call; an empty one stands for a rank that has not got that far.
MismatchError mismatch_error(const std::vector<std::string>& calls);

PeerError died_error(int rank, int peer, const std::string& call);
PeerError left_error(int rank, int peer, const std::string& call);
PeerError timeout_error(int rank, const std::vector<int>& late, Seconds waited,
                        const std::string& call);

/// Writes one line to standard error.
void warn_late(int rank, const std::vector<int>& late, Seconds waited, const std::string& call);
void warn(const std::string& message);

}  // namespace allstep::detail
