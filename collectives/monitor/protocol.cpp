#include "collectives/monitor/protocol.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <utility>

#include "collectives/store_gather.h"
#include "common/text.h"

namespace allstep::detail::monitor {

Process Process::self() {
  std::error_code ignored;
  return {::getpid(), machine_identity() +
                          std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string()};
}

bool Process::has_ended() const {
  if (id <= 0 || space != self().space) return false;
  if (::kill(id, 0) != 0 && errno == ESRCH) return true;
  std::string status;
  std::getline(std::ifstream(concat("/proc/", id, "/stat")), status);
  const std::size_t name_end = status.rfind(')');
  return name_end != std::string::npos && status.compare(name_end, 3, ") Z") == 0;
}

std::vector<LateRank> worth_reporting(std::vector<LateRank> late) {
  std::map<int, LateRank> chosen;
  const auto choose = [&](std::size_t most, const auto& key) {
    const auto end = late.begin() + std::min(most, late.size());
    std::ranges::partial_sort(late, end, {},
                              [&](const LateRank& one) { return std::pair(key(one), one.rank); });
    for (auto one = late.begin(); one != end; ++one) chosen[one->rank] = *one;
  };
  choose(kMostNamed + 1, [](const LateRank& one) { return !one.silent; });
  choose(kMostNamed + 1, [](const LateRank& one) { return one.started; });
  choose(2, [](const LateRank& one) { return -one.extended_for; });
  late.clear();
  for (const auto& [rank, one] : chosen) late.push_back(one);
  return late;
}

// Formatting is left to the hub, which does it only after a mismatch.
void append_call(std::string& messages, const Collective& collective) {
  const std::size_t begin = messages.size();
  const auto append = [&](const auto&... fields) { (wire::append(messages, fields), ...); };
  append(std::uint64_t{0}, Kind::Call, collective.signature(), collective.sequence,
         collective.operation, collective.op, collective.root, collective.buffer.count,
         collective.buffer.type, collective.call.label, collective.call.file, collective.call.line,
         collective.call.in_model);
  const std::uint64_t length = messages.size() - begin - sizeof length;
  std::memcpy(&messages[begin], &length, sizeof length);
}

std::uint64_t signature_of_call(std::string_view packed) {
  return wire::Reader(packed).number<std::uint64_t>();
}

MismatchError::RankCall describe_call(std::string_view packed) {
  wire::Reader in(packed);
  in.number<std::uint64_t>();
  Collective collective;
  collective.sequence = in.number<std::uint64_t>();
  collective.operation = in.number<Operation>();
  collective.op = in.number<ReduceOp>();
  collective.root = in.number<int>();
  collective.buffer.count = in.number<std::size_t>();
  collective.buffer.type = in.number<DataType>();
  collective.call.label = in.text();
  const std::string file = in.text();
  collective.call.file = file.c_str();
  collective.call.line = in.number<int>();
  const bool in_model = collective.call.in_model = in.number<std::uint8_t>() != 0;
  return {0, in.ok() ? collective.describe() : "", in_model};
}

}  // namespace allstep::detail::monitor
