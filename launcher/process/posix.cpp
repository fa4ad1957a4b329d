#include "launcher/process/posix.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "launcher/process/text.h"

namespace allstep::launcher {
namespace {

constexpr auto kSignalNames = std::to_array<std::pair<int, std::string_view>>({
    {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
    {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
    {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
    {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGSTOP, "SIGSTOP"},
    {SIGTSTP, "SIGTSTP"}, {SIGTTIN, "SIGTTIN"}, {SIGTTOU, "SIGTTOU"}, {SIGURG, "SIGURG"},
    {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGPWR, "SIGPWR"},   {SIGSYS, "SIGSYS"},
});

}  // namespace

void throw_errno(std::string_view action) {
  const std::string reason = std::strerror(errno);
  throw Error(concat("cannot ", action, ": ", reason));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_errno("create a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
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

std::optional<std::string> read_file(const std::string& path, std::size_t limit) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  return read_all(file.get(), limit);
}

std::optional<std::string> variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::string host_name() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) throw_errno("read the host name");
  return name.data();
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (getentropy(bytes.data(), count) != 0) throw_errno("draw random bytes");
  return bytes;
}

std::string signal_name(int signal) {
  for (const auto& [number, name] : kSignalNames) {
    if (number == signal) return std::string(name);
  }
  return concat("signal ", signal);
}

std::optional<int> signal_number(std::string_view name) {
  for (const auto& [number, known] : kSignalNames) {
    if (known == name) return number;
  }
  return std::nullopt;
}

int print(std::string_view text) { return write_all(STDOUT_FILENO, text) ? 0 : 1; }

void say(std::string_view message) { write_all(STDERR_FILENO, concat("allstep: ", message, '\n')); }

}  // namespace allstep::launcher
