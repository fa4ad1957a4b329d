#include "launcher/process/posix.h"

#include <unistd.h>

#include <array>
#include <csignal>
#include <utility>

#include "common/text.h"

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
