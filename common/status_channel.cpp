#include "common/status_channel.h"

#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "common/address.h"
#include "common/text.h"
#include "common/wire.h"
#include "common/worker_variables.h"

namespace allstep::detail {
namespace {

/// The name of each BlameReason, in their order.
constexpr std::array<std::string_view, 4> kReasonNames{"died", "left", "timed-out", "failed"};
constexpr std::size_t kLongestReport = 8192;
/// More reports than the kernel queues. A worker that never stops reporting must not hold the
/// launcher.
constexpr int kMostReportsAtOnce = 4096;

bool sent_by_own_user(const msghdr& header) {
  const cmsghdr* attachment = CMSG_FIRSTHDR(&header);
  if (attachment == nullptr || attachment->cmsg_type != SCM_CREDENTIALS) return false;
  ucred sender{};
  std::memcpy(&sender, CMSG_DATA(attachment), sizeof sender);
  return sender.uid == getuid();
}

}  // namespace

std::optional<PeerBlame> StatusReport::blame() const {
  if (event != kBlame || !fields.contains("rank") || !fields.contains("reason")) return {};
  const auto rank = to_number<int>(fields.at("rank"));
  if (!rank || *rank < 0) return {};
  const auto name = std::ranges::find(kReasonNames, fields.at("reason"));
  if (name == kReasonNames.end()) return PeerBlame{*rank, BlameReason::Failed};
  return PeerBlame{*rank, static_cast<BlameReason>(name - kReasonNames.begin())};
}

StatusChannel::StatusChannel(const VariableLookup& variables) {
  const std::string text = variables(kStatusVariable).value_or("");
  const std::size_t mark = text.find('@');
  const auto rank = to_number<int>(std::string_view(text).substr(0, mark));
  if (mark == std::string::npos || !rank || !has_own_stamp(variables)) return;
  rank_ = *rank;
  socket_name_ = text.substr(mark + 1);
}

void StatusChannel::blame(int rank, BlameReason reason) const noexcept {
  const std::string name(kReasonNames[static_cast<std::size_t>(reason)]);
  send({std::string(StatusReport::kBlame), {{"rank", std::to_string(rank)}, {"reason", name}}});
}

void StatusChannel::recovered() const noexcept { send({std::string(StatusReport::kRecovered)}); }

void StatusChannel::send(const StatusReport& report) const noexcept {
  if (socket_name_.empty()) return;
  std::string bytes = wire::pack(rank_, report.event);
  for (const auto& [name, value] : report.fields) bytes += wire::pack(name, value);
  const net::Address address = net::abstract_address(socket_name_);
  const FileDescriptor socket = net::open_socket(AF_UNIX, SOCK_DGRAM);
  // In short turns, so that signals neither lose the report nor prolong the wait.
  const timeval turn{.tv_usec = 100'000};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &turn, sizeof turn);
  for (int turns = 0; turns < 10; ++turns) {
    const ssize_t sent =
        sendto(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL, address.get(), address.size);
    if (sent >= 0 || (errno != EINTR && errno != EAGAIN)) return;
  }
}

StatusListener::StatusListener()
    : name_("allstep-status-" + random_token()),
      socket_(net::open_socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK)) {
  if (!socket_) throw_errno("open a socket");
  net::set_option(socket_, SOL_SOCKET, SO_PASSCRED, 1);
  const net::Address address = net::abstract_address(name_);
  if (bind(socket_.get(), address.get(), address.size) != 0) throw_errno("listen on a Unix socket");
}

std::string StatusListener::variable_for(int rank) const { return concat(rank, '@', name_); }

std::vector<std::pair<int, StatusReport>> StatusListener::receive() {
  std::vector<std::pair<int, StatusReport>> reports;
  std::array<char, kLongestReport> bytes;
  for (int count = 0; count < kMostReportsAtOnce; ++count) {
    iovec data{bytes.data(), bytes.size()};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
    msghdr header{.msg_iov = &data,
                  .msg_iovlen = 1,
                  .msg_control = control.data(),
                  .msg_controllen = control.size()};
    const ssize_t size = recvmsg(socket_.get(), &header, 0);
    if (size < 0) break;
    if ((header.msg_flags & MSG_TRUNC) != 0 || !sent_by_own_user(header)) continue;

    wire::Reader reader({bytes.data(), static_cast<std::size_t>(size)});
    const int rank = reader.number<int>();
    StatusReport report{reader.text()};
    while (reader.more()) {
      const std::string name = reader.text();
      report.fields[name] = reader.text();
    }
    if (reader.ok()) reports.emplace_back(rank, std::move(report));
  }
  return reports;
}

}  // namespace allstep::detail
