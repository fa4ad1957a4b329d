#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/elastic/state_copy.h"

namespace allstep::detail {

/// Keeps on every rank what each has alone, such as its sums of metrics, so that it outlives that
/// rank.
class PerRankState {
 public:
  /// Each rank's bytes.
  using Table = std::vector<std::string>;

  /// Takes those of the `objects` that have PerRank fields out of the list.
  PerRankState(const Group& group, TrackedObjects& objects);

  bool exist() const { return !objects_.empty(); }
  /// This rank's fields, as they are now.
  std::string take() const;

  /// Collective; one small all-gather, unless a rank's part has grown. Returns the bits that any
  /// rank has set in `flags`.
  std::uint64_t exchange(const std::string& mine, std::uint64_t flags, const Call& call);
  /// From the last exchange() that has ended here.
  const Table& table() const { return table_; }

  /// Deals a table of any number of ranks out among those of the group.
  void deal(const Table& table, std::int64_t step);

 private:
  const Group& group_;
  std::vector<Stateful*> objects_;
  std::size_t room_ = 0;  ///< For each rank's bytes. It is the same on all.
  Table table_;
};

}  // namespace allstep::detail
