#include "common/file_descriptor.h"

#include <allstep/error.h>
#include <unistd.h>

#include <fcntl.h>
#include <poll.h>
#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

namespace allstep::detail {

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) ::close(number_);
}

void throw_errno(const std::string& action) {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot " + action + ": " + cause);
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("create a pipe");
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

void set_nonblocking(int descriptor) {
  fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    if (const auto count = write(descriptor, bytes.data(), bytes.size()); count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

std::string read_all(int descriptor, std::size_t limit) {
  std::string bytes;
  std::array<char, 4096> chunk{};
  while (bytes.size() < limit) {
    const auto count = read(descriptor, chunk.data(), std::min(chunk.size(), limit - bytes.size()));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    bytes.append(chunk.data(), count);
  }
  return bytes;
}

}  // namespace allstep::detail
