#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <optional>
#include <string>
#include <vector>

namespace allstep::detail {

/// A key of a dict on which the ranks disagree.
struct Difference {
  struct Side {
    Value value;  ///< None where the key is missing.
    std::vector<int> global_ranks;
  };

  std::string key;
  std::vector<Side> sides;  ///< At least two, in the order of their lowest ranks.

  /// All ranks that are not on the first side.
  std::vector<int> dissenters() const;
};

/// Compares each rank's dict. A rank that gives no value has no say.
std::optional<Difference> first_difference(const Group& group, const std::vector<Value>& of_ranks);

/// Collective. first_difference() of the dicts that the ranks give.
std::optional<Difference> compare_ranks(const Group& group, const Value& mine, const Call& call);

}  // namespace allstep::detail
