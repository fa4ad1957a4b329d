#include "runtime/elastic/own_parts.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "runtime/comm/comm.h"
#include "runtime/elastic/parcel.h"

namespace allstep::detail {
namespace {

struct PartHeader {
  std::uint64_t length = 0;
  std::uint64_t flag = 0;
};

}  // namespace

bool OwnParts::exist() const {
  return std::ranges::any_of(objects_,
                             [](const auto& named) { return named.second->has_own_part(); });
}

std::string OwnParts::take() const {
  List parts;
  for (const auto& [name, object] : objects_) {
    if (object->has_own_part()) parts.push_back(object->own_part());
  }
  return parts.empty() ? "" : to_bytes(std::move(parts));
}

bool OwnParts::exchange(const std::string& mine, bool flag, const Call& call) {
  Comm& group = group_.state();
  const std::size_t slot = sizeof(PartHeader) + room_;
  const auto all = std::make_shared<std::string>(slot * group_.size(), '\0');
  PartHeader header{mine.size(), flag ? 1U : 0U};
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
    flag = flag || header.flag != 0;
  }
  if (longest > room_) {
    room_ = longest + 64;
    return exchange(mine, flag, call);
  }
  table_ = std::move(table);
  return flag;
}

void OwnParts::deal(const Table& table) {
  room_ = 0;
  if (!exist()) return;
  std::vector<Value> of_ranks;
  for (const std::string& bytes : table) of_ranks.push_back(from_bytes(bytes));
  for (std::size_t place = 0; const auto& [name, object] : objects_) {
    if (!object->has_own_part()) continue;
    std::vector<Value> parts;
    parts.reserve(of_ranks.size());
    for (const Value& of_rank : of_ranks) parts.push_back(of_rank[place]);
    object->deal_parts(parts);
    ++place;
  }
}

}  // namespace allstep::detail
