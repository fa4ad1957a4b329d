#include "collectives/shm/sockets.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <random>

#include "collectives/diagnosis.h"
#include "common/text.h"

namespace allstep::detail::shm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* kStoreKey = "shm/socket";
constexpr const char* kActivity = "the set-up of shared memory";

/// An abstract address: it is no file, and vanishes with its socket.
struct Address {
  explicit Address(const std::string& name) {
    const std::size_t copied =
        name.copy(unix_address.sun_path + 1, sizeof(sockaddr_un::sun_path) - 1);
    length = offsetof(sockaddr_un, sun_path) + 1 + copied;
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&unix_address); }

  sockaddr_un unix_address{.sun_family = AF_UNIX};
  socklen_t length;
};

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

FileDescriptor open_socket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!socket) throw_errno("open a Unix socket");
  return socket;
}

bool is_same_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

bool wait_readable(const FileDescriptor& socket, Clock::time_point begin, Seconds timeout) {
  while (true) {
    const double left = (timeout - (Clock::now() - begin)).count();
    if (left <= 0) return false;
    pollfd wanted{.fd = socket.get(), .events = POLLIN};
    if (::poll(&wanted, 1, static_cast<int>(std::min(left, 60.0) * 1000) + 1) > 0) return true;
  }
}

}  // namespace

Sockets::Sockets(Store& store, int rank, int size, Seconds timeout)
    : rank_(rank), timeout_(timeout), peers_(size) {
  if (rank == 0) {
    accept_peers(store);
  } else {
    connect_to_first(store);
  }
}

void Sockets::accept_peers(Store& store) {
  std::random_device random;
  const std::string name = concat("allstep-", std::hex, random(), random(), random(), random());
  const Address address(name);
  const FileDescriptor listener = open_socket();
  if (::bind(listener.get(), address.get(), address.length) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0) {
    throw_errno("listen on a Unix socket");
  }
  store.set(kStoreKey, name);

  std::vector<int> missing;
  for (int peer = 1; peer < std::ssize(peers_); ++peer) missing.push_back(peer);
  const auto begin = Clock::now();
  while (!missing.empty()) {
    if (!wait_readable(listener, begin, timeout_)) {
      throw timeout_error(rank_, missing, timeout_, kActivity);
    }
    FileDescriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket && errno != EINTR && errno != ECONNABORTED) throw_errno("accept another rank");
    int peer = 0;
    if (socket && is_same_user(socket) && wait_readable(socket, begin, timeout_) &&
        ::recv(socket.get(), &peer, sizeof peer, 0) == sizeof peer && std::erase(missing, peer)) {
      peers_[peer] = std::move(socket);
    }
  }
}

void Sockets::connect_to_first(Store& store) {
  const Address address(store.get(kStoreKey, 0));
  peers_[0] = open_socket();
  while (::connect(peers_[0].get(), address.get(), address.length) != 0) {
    if (errno == EINTR) continue;
    throw PeerError(0,
                    concat("rank ", rank_, " cannot reach rank 0 to share memory: it has ended, ",
                           "or is on another host or in another network namespace"));
  }
  if (!is_same_user(peers_[0])) throw Error("ranks that share memory must run as the same user");
  if (::send(peers_[0].get(), &rank_, sizeof rank_, MSG_NOSIGNAL) != sizeof rank_) {
    throw died_error(rank_, 0, kActivity);
  }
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
    if (errno == EPIPE || errno == ECONNRESET) throw died_error(rank_, peer, kActivity);
    if (errno != EINTR) throw_errno(concat("pass shared memory to rank ", peer));
  }
}

FileDescriptor Sockets::receive(int peer) {
  if (!wait_readable(peers_[peer], Clock::now(), timeout_)) {
    throw timeout_error(rank_, {peer}, timeout_, kActivity);
  }
  Message message;
  if (::recvmsg(peers_[peer].get(), &message.header, MSG_CMSG_CLOEXEC) <= 0) {
    throw died_error(rank_, peer, kActivity);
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
