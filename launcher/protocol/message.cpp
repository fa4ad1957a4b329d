#include "launcher/protocol/message.h"

#include <csignal>

#include "common/wire.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

constexpr std::size_t kLongestName = 255;
constexpr int kMostRanks = kMostNodes * kMostWorkersPerNode;
constexpr int kMostCount = 1'000'000'000;

using Length = std::uint32_t;
using FrameReader = wire::BasicReader<Length>;

[[noreturn]] void malformed() { throw Error("it sent a malformed message"); }

bool within(int value, int least, int most) { return least <= value && value <= most; }
bool is_signal(int value) { return within(value, 1, NSIG - 1); }
bool is_name(const std::string& text) {
  return text.size() <= kLongestName && text.find('\0') == std::string::npos;
}

bool valid(const Join& join) {
  return is_name(join.run_id) && is_name(join.host) && is_name(join.role) &&
         within(join.max_nodes, 1, kMostNodes) && within(join.min_nodes, 1, join.max_nodes) &&
         within(join.node_rank, -1, join.max_nodes - 1) &&
         within(join.workers, 1, kMostWorkersPerNode) &&
         within(join.generations, 0, kMostCount / 2) && within(join.restarts, 0, kMostCount) &&
         is_name(join.launch_id);
}

bool valid(const Start& start) {
  return within(start.generation, 0, kMostCount) && within(start.max_restarts, 0, kMostCount) &&
         within(start.restarts, 0, start.max_restarts) && within(start.nodes, 1, kMostNodes) &&
         within(start.node_rank, 0, start.nodes - 1) && within(start.world_size, 1, kMostRanks) &&
         within(start.first_rank, 0, start.world_size - 1) &&
         within(start.role_size, 1, start.world_size) &&
         within(start.first_role_rank, 0, start.role_size - 1) && is_name(start.master_addr) &&
         within(start.master_port, 1, 65535) && within(start.store_port, 0, 65535) &&
         is_name(start.store_socket) && is_name(start.launch_id) &&
         within(start.min_ranks, 0, kMostMembers);
}

bool valid(const Exit& exit) {
  return within(exit.rank, 0, kMostRanks) && is_name(exit.host) && within(exit.code, 0, 255) &&
         (exit.signal == 0 || is_signal(exit.signal)) &&
         exit.stderr_tail.size() <= kLongestMessage / 4 && within(exit.blamed_rank, -1, kMostRanks);
}

bool valid(const Replace& order) {
  return within(order.local_rank, 0, kMostWorkersPerNode - 1) &&
         within(order.rank, order.local_rank, kMostRanks) && within(order.restarts, 0, kMostCount);
}

bool valid(const StacksWanted& wanted) {
  return within(wanted.occasion, StacksWanted::Late, StacksWanted::Asked);
}

bool valid(const MemberRequest& request) { return request.is_valid(); }
bool valid(const Welcome& welcome) { return welcome.heartbeat_ms > 0 && welcome.silence_ms > 0; }
bool valid(const Stop& stop) { return is_signal(stop.signal) && stop.patience_ms >= 0; }
bool valid(const Leaving& leaving) { return is_signal(leaving.signal); }
bool valid(const Forward& order) { return is_signal(order.signal); }
bool valid(const Finish& finish) { return within(finish.code, 0, 255); }
bool valid(const auto& /*message*/) { return true; }

template <std::size_t Index = 0>
Message decode_fields(std::size_t kind, FrameReader& body) {
  if constexpr (Index == std::variant_size_v<Message>) {
    malformed();
  } else {
    if (kind != Index) return decode_fields<Index + 1>(kind, body);
    auto message = body.record<std::variant_alternative_t<Index, Message>>();
    if (!body.ok() || body.more() || !valid(message)) malformed();
    return message;
  }
}

}  // namespace

std::string encode(const Message& message) {
  const auto kind = static_cast<std::uint8_t>(message.index());
  return wire::pack<Length>(
      std::visit([&](const auto& content) { return wire::pack<Length>(kind, content); }, message));
}

std::optional<Message> decode(std::string_view& bytes) {
  if (FrameReader(bytes).number<Length>() > kLongestMessage)
    throw Error("it sent an oversized message");
  FrameReader frame(bytes);
  FrameReader body(frame.view());
  if (!frame.ok()) return std::nullopt;
  bytes = frame.rest();
  return decode_fields(body.number<std::uint8_t>(), body);
}

}  // namespace allstep::launcher
