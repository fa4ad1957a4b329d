// The user's own state, which may or may not be the same on all ranks.

#include <allstep/gather.h>

#include <algorithm>
#include <exception>
#include <set>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/hash.h"
#include "common/text.h"
#include "runtime/api/tracked_shards.h"
#include "runtime/api/tracked_states.h"
#include "runtime/base/fingerprint.h"
#include "runtime/checkpoint/keys.h"
#include "runtime/checkpoint/snapshot.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/difference.h"

namespace allstep::detail {
namespace {

/// The fingerprint and the text of each leaf, by its path.
void list_leaves(const Value& value, const std::string& path, Dict& leaves) {
  const auto below = [&](const auto& key) { return concat(path, path.empty() ? "" : "/", key); };
  if (value.is<Dict>()) {
    for (const auto& [key, field] : value.as<Dict>()) list_leaves(field, below(key), leaves);
  } else if (value.is<List>() || value.is<Tuple>()) {
    const std::size_t count = value.is<List>() ? value.as<List>().size() : value.as<Tuple>().size();
    for (std::size_t index = 0; index < count; ++index) {
      list_leaves(value[index], below(index), leaves);
    }
  } else {
    leaves.emplace_back(path, Tuple{fingerprint(value), value.is<at::Tensor>() ? "" : show(value)});
  }
}

/// Equal for values that have tensors at the same places, in the same order, and large ones of the
/// same form. Fingerprints do not tell, as they take a dict in any order.
std::uint64_t arrangement_of(const Value& value, std::uint64_t hash = 0) {
  hash = mix(hash, value.variant().index());
  if (value.is<Dict>()) {
    for (const auto& [key, field] : value.as<Dict>()) {
      hash = arrangement_of(field, stable_hash(key, hash));
    }
  } else if (value.is<List>() || value.is<Tuple>()) {
    const std::size_t count = value.is<List>() ? value.as<List>().size() : value.as<Tuple>().size();
    for (std::size_t index = 0; index < count; ++index) hash = arrangement_of(value[index], hash);
  } else if (value.is<at::Tensor>() && is_worth_dealing(value.as<at::Tensor>())) {
    hash = stable_hash(show(value), hash);
  }
  return hash;
}

/// Collective. Says where the ranks' values first differ.
std::string describe_difference(const Group& group, const Value& value, const Call& call) {
  Dict mine;
  list_leaves(value, "", mine);
  const std::optional<Difference> found = compare_ranks(group, mine, call);
  if (!found) return "its structure differs between ranks";
  const auto text_of = [&](int side) {
    const Value& leaf = found->sides[side].value;
    return leaf.is_none() ? "nothing" : leaf[1].as<std::string>();
  };
  return concat(found->key.empty() ? "its value" : found->key, " differs between rank ",
                group.state().global_rank(0), " and ", name_ranks(found->dissenters()),
                text_of(0).empty() || text_of(1).empty()
                    ? ""
                    : concat(" (", text_of(0), " and ", text_of(1), ')'));
}

class UserValue : public Stateful {
 public:
  UserValue(Group group, std::string name, TrackedValue tracked)
      : group_(std::move(group)), name_(std::move(name)), tracked_(std::move(tracked)) {}

  StateDict state_dict(Scope scope) override {
    if (scope == Scope::Checkpoint) return compared_state();
    if (!tracked_.per_rank) {
      if (scope == Scope::Rollback && tracked_.keep) return {.undo = tracked_.keep()};
      return {.fields = {{"value", tracked_.take().state}}};
    }
    if (!tracked_.restore_from_all) {
      throw Error(concat("with --min-ranks the number of ranks can change, so track_per_rank(\"",
                         name_, "\") needs a `regroup` function"));
    }
    return {.fields = {{"value", tracked_.take().state, Placement::PerRank}}};
  }

  void load_state_dict(const StateSource& source, Scope scope) override {
    const bool has_shards = scope == Scope::Checkpoint && source.has(kOwnShardsField);
    if (has_shards) tracked_.open_shards(source, own_shards(source));
    const char* field = has_shards ? kOutlineField : "value";
    if (!(scope == Scope::Checkpoint ? source.has("ranks") : tracked_.per_rank)) {
      if (scope != Scope::Rollback || !tracked_.keep) tracked_.restore(source.get(field));
      return;
    }
    if (const std::optional<Value> own = source.own(field)) return tracked_.restore(*own);
    // Without track_per_rank(), rank 0's state serves for all only beside the same weights.
    if (tracked_.restore_from_all && (tracked_.per_rank || !source.has(kTrainedApartField))) {
      return tracked_.restore_from_all(source.of_all_ranks(field));
    }
    const Value difference = source.get("difference");
    const auto ranks = source.get("ranks").as<std::int64_t>();
    throw Error(concat('"', name_, "\" was saved for each of ", ranks, " ranks",
                       difference.is_none() ? "" : concat(", as ", difference.as<std::string>()),
                       ". Resume on ", ranks,
                       " ranks, or track it with track_per_rank() and a `regroup` function, which "
                       "makes a rank's state from all the saved ones"));
  }

 private:
  Value own_shards(const StateSource& source) const {
    if (!tracked_.open_shards)
      throw Error(concat('"', name_, "\" has DTensors, which need Python"));
    const Value keys = source.get(kOwnShardsField);
    if (keys.as<List>().empty()) return Dict();
    if (std::optional<Value> own = source.own(kLocalTensorsField)) return *std::move(own);
    throw Error(concat('"', name_, "\" was saved for each rank, as their parts of ",
                       keys.as<List>()[0].as<std::string>(),
                       " make up no one tensor. Resume on as many ranks as saved it"));
  }

  /// Collective. The state, placed by whether the ranks have the same.
  StateDict compared_state() {
    const Group& group = group_;
    const Call call(concat("state of ", name_));
    TrackedValue::Taken taken;
    Tuple report;
    std::exception_ptr foreign_failure;
    try {
      taken = tracked_.take();
      const bool compare = group.size() > 1 && !tracked_.per_rank;
      report = {Value(), compare ? fingerprint(taken.trained) : 0,
                compare ? fingerprint(taken.compared) : 0,
                compare ? arrangement_of(taken.state) : 0, !taken.shards.empty()};
    } catch (const Error& error) {
      report = {error.what()};
    } catch (const std::exception& error) {
      report = {error.what()};
      foreign_failure = std::current_exception();
    }
    const std::vector<Value> all = gather_each(group, report, call);
    if (foreign_failure) std::rethrow_exception(foreign_failure);
    for (int rank = 0; rank < group.size(); ++rank) {
      if (all[rank][0].is_none()) continue;
      throw Error(concat("cannot save \"", name_, "\" of rank ", group.state().global_rank(rank),
                         ": ", all[rank][0].as<std::string>()));
    }
    const auto differs = [&](std::size_t field) {
      std::set<std::int64_t> prints;
      for (const Value& of_rank : all) prints.insert(of_rank[field].as<std::int64_t>());
      return prints.size() > 1;
    };
    const bool has_shards =
        std::ranges::any_of(all, [](const Value& of_rank) { return of_rank[4].as<bool>(); });
    StateDict state = has_shards ? place_shards(group, taken, call) : StateDict();
    const char* field = has_shards ? kOutlineField : "value";
    const bool trained_apart = differs(1);
    if (!tracked_.per_rank && !trained_apart && !differs(2)) {
      state.fields.push_back(
          {field, taken.state, differs(3) ? Placement::FirstRank : Placement::Replicated});
      return state;
    }
    const Value difference =
        tracked_.per_rank
            ? Value()
            : describe_difference(group, trained_apart ? taken.trained : taken.compared, call);
    state.fields.push_back({"ranks", group.size()});
    state.fields.push_back({"difference", difference});
    state.fields.push_back({field, taken.state, Placement::PerRank});
    if (trained_apart) state.fields.push_back({kTrainedApartField, difference});
    return state;
  }

  Group group_;
  std::string name_;
  TrackedValue tracked_;
};

}  // namespace

std::unique_ptr<Stateful> value_state(Group group, std::string name, TrackedValue tracked) {
  return std::make_unique<UserValue>(std::move(group), std::move(name), std::move(tracked));
}

}  // namespace allstep::detail
