#include "runtime/objects/difference.h"

#include <allstep/gather.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "runtime/base/dict_index.h"
#include "runtime/base/fingerprint.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {

std::vector<int> Difference::dissenters() const {
  std::vector<int> ranks;
  for (std::size_t side = 1; side < sides.size(); ++side) {
    ranks.insert(ranks.end(), sides[side].global_ranks.begin(), sides[side].global_ranks.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::optional<Difference> first_difference(const Group& group, const std::vector<Value>& of_ranks) {
  std::map<int, DictIndex> dicts;
  for (int rank = 0; rank < std::ssize(of_ranks); ++rank) {
    if (!of_ranks[rank].is_none()) dicts.try_emplace(rank, of_ranks[rank]);
  }
  std::unordered_set<std::string_view> compared;
  for (const auto& holder : dicts) {
    for (const auto& [key, unused] : of_ranks[holder.first].as<Dict>()) {
      if (!compared.insert(key).second) continue;
      Difference found{key};
      std::map<std::uint64_t, std::size_t> side_of;
      for (const auto& [rank, dict] : dicts) {
        const Value value = dict.find(key) != nullptr ? *dict.find(key) : Value();
        const auto [side, is_new] = side_of.try_emplace(fingerprint(value), found.sides.size());
        if (is_new) found.sides.push_back({value});
        found.sides[side->second].global_ranks.push_back(group.state().global_rank(rank));
      }
      if (found.sides.size() > 1) return found;
    }
  }
  return std::nullopt;
}

std::optional<Difference> compare_ranks(const Group& group, const Value& mine, const Call& call) {
  return first_difference(group, gather_each(group, mine, call));
}

}  // namespace allstep::detail
