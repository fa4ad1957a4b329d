#include "collectives/shm/sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "collectives/diagnosis.h"
#include "collectives/setup_error.h"
#include "common/address.h"
#include "common/host.h"
#include "common/text.h"

namespace allstep::detail::shm {
namespace {

constexpr const char* kStoreKey = "shm/socket";
constexpr const char* kActivity = "the set-up of shared memory";

/// One byte, with room for a file descriptor.
struct Message {
  Message() = default;
  Message(const Message&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{.msg_iov = &data,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

FileDescriptor packet_socket() {
  FileDescriptor socket = net::open_socket(AF_UNIX, SOCK_SEQPACKET);
  if (!socket) throw_errno("open a Unix socket");
  return socket;
}

}  // namespace

Sockets::Sockets(Store& store, const Communicator& owner)
    : members_(owner.members()), rank_(owner.rank()), owner_(owner), peers_(owner.size()) {
  if (rank_ == 0) {
    accept_peers(store);
  } else {
    connect_to_first(store);
  }
}

void Sockets::accept_peers(Store& store) {
  const std::string name = "allstep-" + random_token();
  const net::Address address = net::abstract_address(name);
  const FileDescriptor listener = packet_socket();
  if (::bind(listener.get(), address.get(), address.size) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0) {
    throw_errno("listen on a Unix socket");
  }
  store.set(kStoreKey, name);

  std::vector<int> missing;
  for (int peer = 1; peer < std::ssize(peers_); ++peer) missing.push_back(peer);
  Deadline deadline(owner_.timeout());
  while (!missing.empty()) {
    await_input(listener, deadline, missing);
    FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket && errno != EINTR && errno != ECONNABORTED) throw_errno("accept another rank");
    if (!socket || !net::is_same_user(socket)) continue;
    await_input(socket, deadline, missing);
    int peer = 0;
    if (::recv(socket.get(), &peer, sizeof peer, 0) == sizeof peer && std::erase(missing, peer)) {
      peers_[peer] = std::move(socket);
    }
  }
}

void Sockets::connect_to_first(Store& store) {
  const net::Address address = net::abstract_address(store.get(kStoreKey, 0));
  peers_[0] = packet_socket();
  while (::connect(peers_[0].get(), address.get(), address.size) != 0) {
    if (errno == EINTR) continue;
    throw PeerError(members_.id_of(0),
                    concat("rank ", members_.id(), " cannot reach rank ", members_.id_of(0),
                           " to share memory: it has ended, ",
                           "or is on another host or in another network namespace"));
  }
  if (!net::is_same_user(peers_[0]))
    throw SetupError("ranks that share memory must run as the same user");
  if (::send(peers_[0].get(), &rank_, sizeof rank_, MSG_NOSIGNAL) != sizeof rank_) {
    throw died(0);
  }
}

void Sockets::await_input(const FileDescriptor& socket, Deadline& deadline,
                          const std::vector<int>& late) const {
  constexpr int kMilliseconds = 20;
  for (pollfd wanted{.fd = socket.get(), .events = POLLIN};
       ::poll(&wanted, 1, kMilliseconds) <= 0;) {
    members_.check_alarm();
    check_deadline(deadline, members_.id(), members_.ids_of(late), kActivity);
  }
}

PeerError Sockets::died(int peer) const {
  return died_error(members_.id(), members_.id_of(peer), kActivity);
}

FileDescriptor Sockets::share(FileDescriptor file) {
  if (rank_ != 0) return receive(0);
  for (int peer = 1; peer < std::ssize(peers_); ++peer) send(peer, file);
  return file;
}

void Sockets::meet() {
  if (rank_ != 0) send(0);
  for (int peer = 1; rank_ == 0 && peer < std::ssize(peers_); ++peer) receive(peer);
  share({});
}

void Sockets::send(int peer, const FileDescriptor& file) {
  Message message;
  if (file) {
    cmsghdr* attachment = CMSG_FIRSTHDR(&message.header);
    attachment->cmsg_len = CMSG_LEN(sizeof(int));
    attachment->cmsg_level = SOL_SOCKET;
    attachment->cmsg_type = SCM_RIGHTS;
    const int number = file.get();
    std::memcpy(CMSG_DATA(attachment), &number, sizeof number);
  } else {
    message.header.msg_controllen = 0;
  }
  while (::sendmsg(peers_[peer].get(), &message.header, MSG_NOSIGNAL) < 0) {
    if (errno == EPIPE || errno == ECONNRESET) throw died(peer);
    if (errno != EINTR) throw_errno(concat("pass shared memory to rank ", members_.id_of(peer)));
  }
}

FileDescriptor Sockets::receive(int peer) {
  Deadline deadline(owner_.timeout());
  await_input(peers_[peer], deadline, {peer});
  Message message;
  if (::recvmsg(peers_[peer].get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) {
    throw died(peer);
  }
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error("cannot receive shared memory: too many open files");
  }
  int number = -1;
  if (const cmsghdr* attachment = CMSG_FIRSTHDR(&message.header)) {
    std::memcpy(&number, CMSG_DATA(attachment), sizeof number);
  }
  return FileDescriptor(number);
}

}  // namespace allstep::detail::shm
