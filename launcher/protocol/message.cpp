#include "launcher/protocol/message.h"

#include <algorithm>
#include <csignal>
#include <utility>
#include <vector>

#include "common/text.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {
namespace {

constexpr std::size_t kLongestName = 255;
constexpr int kMostRanks = kMostNodes * kMostWorkersPerNode;
constexpr int kMostCount = 1'000'000'000;

void put(std::string& bytes, int value) {
  for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(value >> shift);
}

void put(std::string& bytes, bool value) { bytes += static_cast<char>(value); }

void put(std::string& bytes, const std::string& text) {
  put(bytes, static_cast<int>(text.size()));
  bytes += text;
}

void put(std::string& bytes, const std::vector<int>& numbers) {
  put(bytes, static_cast<int>(numbers.size()));
  for (const int number : numbers) put(bytes, number);
}

[[noreturn]] void malformed() { throw Error("it sent a malformed message"); }

std::string_view take(std::string_view& bytes, std::size_t count) {
  if (count > bytes.size()) malformed();
  const auto taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint32_t take_unsigned(std::string_view& bytes, std::size_t size = 4) {
  std::uint32_t value = 0;
  for (int shift = 0; const char byte : take(bytes, size)) {
    value |= std::uint32_t{static_cast<unsigned char>(byte)} << std::exchange(shift, shift + 8);
  }
  return value;
}

void get(std::string_view& bytes, int& value) { value = static_cast<int>(take_unsigned(bytes)); }

void get(std::string_view& bytes, bool& value) {
  const auto byte = take_unsigned(bytes, 1);
  if (byte > 1) malformed();
  value = byte == 1;
}

void get(std::string_view& bytes, std::string& text) { text = take(bytes, take_unsigned(bytes)); }

void get(std::string_view& bytes, std::vector<int>& numbers) {
  for (auto count = take_unsigned(bytes); count > 0; --count) get(bytes, numbers.emplace_back());
}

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

bool valid(const MemberRequest& request) { return request.is_valid(); }
bool valid(const Welcome& welcome) { return welcome.heartbeat_ms > 0 && welcome.silence_ms > 0; }
bool valid(const Stop& stop) { return is_signal(stop.signal) && stop.patience_ms >= 0; }
bool valid(const Leaving& leaving) { return is_signal(leaving.signal); }
bool valid(const Forward& order) { return is_signal(order.signal); }
bool valid(const Finish& finish) { return within(finish.code, 0, 255); }
bool valid(const auto& /*message*/) { return true; }

template <std::size_t Index = 0>
Message decode_fields(std::size_t kind, std::string_view bytes) {
  if constexpr (Index == std::variant_size_v<Message>) {
    malformed();
  } else {
    if (kind != Index) return decode_fields<Index + 1>(kind, bytes);
    std::variant_alternative_t<Index, Message> message;
    std::apply([&](auto&... field) { (get(bytes, field), ...); }, message.fields(message));
    if (!bytes.empty() || !valid(message)) malformed();
    return message;
  }
}

}  // namespace

std::string encode(const Message& message) {
  std::string body(1, static_cast<char>(message.index()));
  const auto put_all = [&](const auto&... field) { (put(body, field), ...); };
  std::visit([&](const auto& content) { std::apply(put_all, content.fields(content)); }, message);
  std::string frame;
  put(frame, body);
  return frame;
}

std::optional<Message> decode(std::string_view& bytes) {
  if (bytes.size() < 4) return std::nullopt;
  std::string_view rest = bytes;
  const auto size = take_unsigned(rest);
  if (size > kLongestMessage) throw Error("it sent an oversized message");
  if (size > rest.size()) return std::nullopt;
  std::string_view body = take(rest, size);
  bytes = rest;
  const auto kind = take_unsigned(body, 1);
  return decode_fields(kind, body);
}

}  // namespace allstep::launcher
