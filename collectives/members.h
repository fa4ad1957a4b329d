#pragma once

#include <numeric>
#include <utility>
#include <vector>

namespace allstep::detail {

/// The processes of a group, and which of them this one is.
///
/// A rank is a place in one group. An id is a process's rank in the job's first group: it stays the
/// same in sub-groups and on later connections, and is what errors and warnings call its rank.
class Members {
 public:
  /// A whole job, in which ranks and ids are the same.
  Members(int rank, int size) : rank_(rank), ids_(size > 0 ? size : 0) {
    std::iota(ids_.begin(), ids_.end(), 0);
  }
  Members(int rank, std::vector<int> ids) : rank_(rank), ids_(std::move(ids)) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ids_.size()); }
  int id() const { return id_of(rank_); }
  int id_of(int rank) const { return ids_.at(rank); }
  const std::vector<int>& ids() const { return ids_; }

  std::vector<int> ids_of(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = id_of(rank);
    return ranks;
  }

 private:
  int rank_;
  std::vector<int> ids_;
};

}  // namespace allstep::detail
