#pragma once

#include <string>
#include <vector>

namespace allstep::trainer {

/// Where the time of a job's steps went.
struct Waiting {
  struct Rank {
    int id = 0;
    double waited = 0;   ///< Seconds that the rank waited for its peers.
    double loading = 0;  ///< Seconds that the rank waited for its data.
    double share = 0;    ///< The rank's fraction of a batch, at the job's end.
  };

  double seconds = 0;
  std::vector<Rank> ranks;  ///< Two or more.
  bool balanced = false;
  bool one_host = false;
  bool more_ranks_than_cores = false;

  /// The figures, and then in plain words who was waited for and what would help.
  std::string text() const;
};

}  // namespace allstep::trainer
