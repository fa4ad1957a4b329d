#include "runtime/elastic/per_rank_state.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "runtime/comm/comm.h"
#include "runtime/objects/message.h"

namespace allstep::detail {
namespace {

struct PartHeader {
  std::uint64_t length = 0;
  std::uint64_t flags = 0;
};

}  // namespace

PerRankState::PerRankState(const Group& group, TrackedObjects& objects) : group_(group) {
  std::erase_if(objects, [&](const auto& named) {
    const std::vector<StateEntry> fields = named.second->state_dict(Scope::Rollback).fields;
    if (fields.empty() || fields[0].placement != Placement::PerRank) return false;
    objects_.push_back(named.second);
    return true;
  });
}

std::string PerRankState::take() const {
  List parts;
  for (Stateful* object : objects_) {
    Dict fields;
    for (StateEntry& field : object->state_dict(Scope::Rollback).fields) {
      fields.emplace_back(std::move(field.key), std::move(field.value));
    }
    parts.emplace_back(std::move(fields));
  }
  return parts.empty() ? "" : to_bytes(std::move(parts));
}

std::uint64_t PerRankState::exchange(const std::string& mine, std::uint64_t flags,
                                     const Call& call) {
  Comm& group = group_.state();
  const std::size_t slot = sizeof(PartHeader) + room_;
  const auto all = std::make_shared<std::string>(slot * group_.size(), '\0');
  PartHeader header{mine.size(), flags};
  char* own = all->data() + slot * group_.rank();
  std::memcpy(own, &header, sizeof header);
  mine.copy(own + sizeof header, room_);
  group.wait(group.host().all_gather({all->data(), all->size(), DataType::UInt8, all}, call));

  Table table;
  std::size_t longest = 0;
  for (std::size_t begin = 0; begin < all->size(); begin += slot) {
    std::memcpy(&header, all->data() + begin, sizeof header);
    table.push_back(all->substr(begin + sizeof header, std::min(header.length, room_)));
    longest = std::max(longest, header.length);
    flags |= header.flags;
  }
  if (longest > room_) {
    room_ = longest + 64;
    return exchange(mine, flags, call);
  }
  table_ = std::move(table);
  return flags;
}

void PerRankState::deal(const Table& table, std::int64_t step) {
  room_ = 0;
  if (!exist()) return;
  std::vector<Value> of_ranks;
  for (const std::string& bytes : table) of_ranks.push_back(from_bytes(bytes));
  const auto rank =
      std::ssize(table) == group_.size() ? std::optional(group_.rank()) : std::nullopt;
  for (std::size_t place = 0; place < objects_.size(); ++place) {
    std::vector<Value> parts;
    parts.reserve(of_ranks.size());
    for (const Value& of_rank : of_ranks) parts.push_back(of_rank[place]);
    StateCopy(std::move(parts), rank, step).load_into(*objects_[place], Scope::Rollback);
  }
}

}  // namespace allstep::detail
