#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "runtime/elastic/state_copy.h"

namespace allstep::detail {

/// Keeps on every rank what each has alone, such as its sums of metrics, so that it outlives that
/// rank.
class OwnParts {
 public:
  /// Each rank's bytes.
  using Table = std::vector<std::string>;

  OwnParts(const Group& group, const TrackedObjects& objects) : group_(group), objects_(objects) {}

  bool exist() const;
  /// This rank's, as they are now.
  std::string take() const;

  /// Collective; one small all-gather, unless a rank's part has grown. Returns whether any rank has
  /// set `flag`.
  bool exchange(const std::string& mine, bool flag, const Call& call);
  /// From the last exchange() that has ended here.
  const Table& table() const { return table_; }

  /// Deals a table of any number of ranks out among those of the group.
  void deal(const Table& table);

 private:
  const Group& group_;
  const TrackedObjects& objects_;
  std::size_t room_ = 0;  ///< For each rank's bytes. It is the same on all.
  Table table_;
};

}  // namespace allstep::detail
