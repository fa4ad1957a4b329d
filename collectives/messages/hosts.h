#pragma once

#include <map>
#include <string>
#include <vector>

namespace allstep::detail::messages {

/// Which ranks reach each other without a network. Hosts are numbered by their first ranks.
struct Hosts {
  /// `names` has each rank's host, and may be longer than the group.
  Hosts(const std::vector<std::string>& names, int ranks) {
    std::map<std::string, int> numbers;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto [host, is_new] = numbers.try_emplace(names.at(rank), numbers.size());
      if (is_new) ranks_on.emplace_back();
      of_rank.push_back(host->second);
      ranks_on[host->second].push_back(rank);
    }
  }

  int count() const { return static_cast<int>(ranks_on.size()); }
  bool are_apart(int rank, int other) const { return of_rank[rank] != of_rank[other]; }
  /// The ranks on a rank's host, with itself.
  const std::vector<int>& neighbours(int rank) const { return ranks_on[of_rank[rank]]; }

  /// The one rank on `host` that deals with `rank`, which is `rank` itself on its own host.
  int proxy(int host, int rank) const {
    return of_rank[rank] == host ? rank : ranks_on[host][rank % ranks_on[host].size()];
  }

  std::vector<int> of_rank;
  std::vector<std::vector<int>> ranks_on;
};

}  // namespace allstep::detail::messages
