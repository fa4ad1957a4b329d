#include "runtime/objects/shared_settings.h"

#include <allstep/gather.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "common/text.h"
#include "runtime/base/fingerprint.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/difference.h"

namespace allstep::detail {
namespace {

std::string shared_name(const std::string& topic) { return topic.substr(0, topic.find('#')); }

/// One rank's topic, as the others get it.
struct Declaration {
  std::string topic;
  Value values;
  std::string remedy;
  bool is_exact = true;
};
using Declarations = std::vector<Declaration>;

/// Of the keys that both have.
std::vector<std::string> differing_keys(const Declaration& one, const Declaration& other) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : one.values.as<Dict>()) {
    const Value* theirs = other.values.find(key);
    if (theirs == nullptr || fingerprint(*theirs) == fingerprint(value)) continue;
    if (one.is_exact || many_items_differ(value.as<List>(), theirs->as<List>())) {
      keys.push_back(key);
    }
  }
  return keys;
}

const Declaration& closest(const Declarations& among, const Declaration& wanted) {
  return *std::ranges::min_element(
      among, {}, [&](const Declaration& other) { return differing_keys(wanted, other).size(); });
}

Declarations without_partner(const Declarations& mine, const Declarations& theirs) {
  Declarations left;
  for (const Declaration& one : mine) {
    if (theirs.empty() || !differing_keys(one, closest(theirs, one)).empty()) left.push_back(one);
  }
  return left;
}

[[noreturn]] void refuse_settings(const Group& group, const std::vector<Declarations>& ranks,
                                  const Declaration& one, const Declaration& other,
                                  const Call& call) {
  const std::string key = differing_keys(one, other).front();
  std::vector<Value> of_ranks;
  for (const Declarations& theirs : ranks) {
    const Value* value = theirs.empty() ? nullptr : closest(theirs, one).values.find(key);
    of_ranks.push_back(value != nullptr ? Value(Dict{{key, *value}}) : Value());
  }
  const Difference difference = first_difference(group, of_ranks).value_or(Difference());
  std::string message = concat("the ranks disagree on ", key, " of ", shared_name(one.topic),
                               " at ", call.place(), ':');
  for (const auto& [value, who] : difference.sides) {
    message += concat("\n  ", name_ranks(who), ": ", show(value));
  }
  throw Error(concat(message, '\n',
                     one.remedy.empty() ? "Set it to the same value on all ranks." : one.remedy));
}

/// Throws if two ranks each have something that the other lacks.
void require_partners(const Group& group, const std::vector<Declarations>& ranks,
                      const Call& call) {
  const Declarations* fewest = nullptr;
  for (const Declarations& of_rank : ranks) {
    if (!of_rank.empty() && (fewest == nullptr || of_rank.size() < fewest->size())) {
      fewest = &of_rank;
    }
  }
  if (fewest == nullptr) return;
  for (const Declarations& of_rank : ranks) {
    const Declarations ours = without_partner(*fewest, of_rank);
    const Declarations theirs = without_partner(of_rank, *fewest);
    if (ours.empty() || theirs.empty()) continue;
    refuse_settings(group, ranks, ours[0], closest(theirs, ours[0]), call);
  }
}

}  // namespace

bool many_items_differ(const List& one, const List& other) {
  std::size_t differing = 0;
  for (std::size_t item = 0; item < std::min(one.size(), other.size()); ++item) {
    differing += fingerprint(one[item]) != fingerprint(other[item]) ? 1 : 0;
  }
  return 3 * differing > one.size();
}

SharedSettings& SharedSettings::of(Comm& group) { return group.attachments.get<SharedSettings>(); }

void SharedSettings::declare(const std::string& topic, Dict values, std::string remedy, Kind kind) {
  Value fields(std::move(values));
  const std::uint64_t hash = mix(stable_hash(shared_name(topic)), fingerprint(fields));
  const std::lock_guard lock(mutex_);
  Topic& entry = topics_[topic];
  entry = {std::move(fields), std::move(remedy), hash, entry.unpaired, kind};
}

void SharedSettings::forget(const std::string& topic) {
  const std::lock_guard lock(mutex_);
  topics_.erase(topic);
}

std::uint64_t SharedSettings::digest() const {
  const std::lock_guard lock(mutex_);
  std::uint64_t sum = 0;
  for (const auto& [name, topic] : topics_) sum += topic.unpaired ? 0 : topic.hash;
  return sum;
}

void SharedSettings::check(const Group& group, const Call& call) {
  List mine;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [name, topic] : topics_) {
      mine.emplace_back(Tuple{name, topic.values, topic.remedy, topic.kind == Kind::Exact});
    }
    std::erase_if(topics_, [](const auto& entry) { return entry.second.kind != Kind::Exact; });
  }
  std::map<std::string, std::vector<Declarations>> by_name;
  const std::vector<Value> all = gather_each(group, mine, call.as("settings"));
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const Value& sent : all[rank].as<List>()) {
      const auto& topic = sent[0].as<std::string>();
      auto& ranks = by_name.try_emplace(shared_name(topic), group.size()).first->second;
      ranks[rank].push_back({topic, sent[1], sent[2].as<std::string>(), sent[3].as<bool>()});
    }
  }
  std::set<std::string> unpaired;
  for (const auto& [name, ranks] : by_name) {
    require_partners(group, ranks, call);
    for (const Declarations& theirs : ranks) {
      for (const Declaration& left : without_partner(ranks[group.rank()], theirs)) {
        unpaired.insert(left.topic);
      }
    }
  }
  const std::lock_guard lock(mutex_);
  for (auto& [name, topic] : topics_) topic.unpaired = unpaired.contains(name);
}

}  // namespace allstep::detail
