#pragma once

#include <string>
#include <vector>

namespace allstep::detail {

/// Where the time of a job's steps went.
struct Waiting {
  struct Rank {
    int id = 0;
    double waited = 0;   ///< Seconds that the rank waited for its peers.
    double loading = 0;  ///< Seconds that the rank waited for its data.
    double share = 0;    ///< The rank's fraction of a batch, at the job's end.
  };

  /// What the reader of the advice calls each remedy.
  struct Remedies {
    const char* more_loaders;
    const char* turn_balance_on;
    const char* balance;
    const char* batch_size;
    const char* narrow_wire;
  };

  double seconds = 0;
  std::vector<Rank> ranks;
  bool balanced = false;
  bool one_host = false;
  bool more_ranks_than_cores = false;
  double link_rate = 0;         ///< Bytes a second between hosts, or 0 if it was not measured.
  double bytes = 0;             ///< What all ranks had to send to other hosts.
  double compressed_bytes = 0;  ///< What they sent for that.

  /// The whole time, and the part that went into loading.
  std::string loading_text() const;
  /// The figures, and then in plain words who was waited for and what would help.
  std::string text(const Remedies& remedies) const;
};

}  // namespace allstep::detail
