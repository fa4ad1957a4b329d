#include "runtime/api/tracked_shards.h"

#include <allstep/gather.h>
#include <c10/util/accumulate.h>

#include <map>
#include <set>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/fingerprint.h"

namespace allstep::detail {
namespace {

/// What all ranks have of one tensor.
struct Holdings {
  using Range = std::pair<std::int64_t, std::int64_t>;  ///< The first element, and the count.

  /// Whether the ranges follow each other from the first element to the last.
  bool tile() const {
    std::int64_t end = 0;
    for (const auto& [range, ranks] : holders) {
      if (range.first != end) return false;
      end += range.second;
    }
    return forms.size() == 1 && end == elements;
  }

  std::map<Range, std::vector<int>> holders;
  std::set<std::int64_t> forms;
  std::int64_t elements = 0;
};

Holdings::Range range_of(const TensorShard& shard) {
  return {shard.place.begin, shard.elements.numel()};
}

/// Collective.
std::map<std::string, Holdings> gather_holdings(const Group& group,
                                                const std::vector<TensorShard>& shards,
                                                const Call& call) {
  Dict mine;
  for (const TensorShard& shard : shards) {
    if (shard.elements.numel() == 0) continue;
    const std::uint64_t form =
        stable_hash(concat(shard.elements.scalar_type(), ' ', join(shard.place.sizes), ' ',
                           join(shard.place.strides)));
    mine.emplace_back(shard.key, Tuple{form, c10::multiply_integers(shard.place.sizes),
                                       shard.place.begin, shard.elements.numel()});
  }
  std::map<std::string, Holdings> all;
  for (int rank = 0; const Value& of_rank : gather_each(group, mine, call)) {
    for (const auto& [key, fields] : of_rank.as<Dict>()) {
      const auto& numbers = fields.as<Tuple>();
      Holdings& holdings = all[key];
      holdings.forms.insert(numbers[0].as<std::int64_t>());
      holdings.elements = numbers[1].as<std::int64_t>();
      holdings.holders[{numbers[2].as<std::int64_t>(), numbers[3].as<std::int64_t>()}].push_back(
          rank);
    }
    ++rank;
  }
  return all;
}

/// Collective. The keys whose parts make up no one tensor. Only what several ranks have is read.
std::set<std::string> unjoinable_keys(const Group& group, const std::vector<TensorShard>& shards,
                                      const std::map<std::string, Holdings>& all,
                                      const Call& call) {
  std::set<std::string> keys;
  for (const auto& [key, holdings] : all) {
    if (!holdings.tile()) keys.insert(key);
  }
  Dict mine;
  for (const TensorShard& shard : shards) {
    if (shard.elements.numel() > 0 && all.at(shard.key).holders.at(range_of(shard)).size() > 1) {
      mine.emplace_back(shard.key, Tuple{shard.place.begin, fingerprint(shard.elements)});
    }
  }
  std::map<std::pair<std::string, std::int64_t>, std::int64_t> first_prints;
  for (const Value& of_rank : gather_each(group, mine, call)) {
    for (const auto& [key, fields] : of_rank.as<Dict>()) {
      const auto begin = fields[std::size_t{0}].as<std::int64_t>();
      const auto print = fields[1].as<std::int64_t>();
      if (first_prints.try_emplace({key, begin}, print).first->second != print) keys.insert(key);
    }
  }
  return keys;
}

}  // namespace

StateDict place_shards(const Group& group, const TrackedValue::Taken& taken, const Call& call) {
  const std::map<std::string, Holdings> all = gather_holdings(group, taken.shards, call);
  const std::set<std::string> unjoinable = unjoinable_keys(group, taken.shards, all, call);
  StateDict state{.fields = {{kOwnShardsField, List(unjoinable.begin(), unjoinable.end())}}};
  Dict local;
  for (const TensorShard& shard : taken.shards) {
    if (unjoinable.contains(shard.key)) {
      local.emplace_back(shard.key, shard.local);
    } else if (shard.elements.numel() > 0) {
      const std::vector<int>& holders = all.at(shard.key).holders.at(range_of(shard));
      if (holders[stable_hash(shard.key) % holders.size()] != group.rank()) continue;
      state.tensors.push_back({shard.key, shard.elements, Placement::Sharded, shard.place});
    }
  }
  if (!unjoinable.empty()) state.fields.push_back({kLocalTensorsField, local, Placement::PerRank});
  for (const auto& [key, tensor] : taken.unsharded) {
    if (!all.contains(key)) state.tensors.push_back({key, tensor, Placement::FirstRank});
  }
  return state;
}

}  // namespace allstep::detail
