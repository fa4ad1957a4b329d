#include "launcher/logs/console.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "common/text.h"
#include "launcher/errors.h"

namespace allstep::launcher {
namespace {

bool same_file(int first, int second) {
  struct stat one{};
  struct stat other{};
  return fstat(first, &one) == 0 && fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

bool is_terminal(int descriptor, std::optional<int> columns) {
  return columns ? *columns > 0 : isatty(descriptor) == 1;
}

}  // namespace

Console::Console(std::optional<int> columns)
    : columns_(columns), out_(STDOUT_FILENO, is_terminal(STDOUT_FILENO, columns)) {
  if (!same_file(STDOUT_FILENO, STDERR_FILENO)) {
    err_.emplace(STDERR_FILENO, is_terminal(STDERR_FILENO, columns));
  }
}

winsize Console::window(StreamKind kind) {
  winsize size{.ws_row = 24, .ws_col = static_cast<unsigned short>(columns_.value_or(80))};
  if (!columns_) ioctl(outlet(kind).descriptor, TIOCGWINSZ, &size);
  return size;
}

void Console::say(std::string_view message) {
  Screen::Line line{.text = concat("allstep: ", without_escapes(message))};
  outlet(Stderr).screen.finish(line);
  outlet(Stderr).flush();
}

bool Console::is_echo(int rank, std::string_view line) {
  if (first_printers_.size() > 4096) forget_echoes();
  const auto [first, fresh] =
      first_printers_.try_emplace(std::hash<std::string_view>()(line), rank);
  return !fresh && (first->second != rank || rank < 0);
}

void Console::watch(Poller& poller) {
  out_.writer.watch(poller);
  const int error = out_.writer.error();
  if (error != 0 && error != EPIPE && !write_error_told_) {
    write_error_told_ = true;
    say(concat("warning: the job goes on without its stdout: ", std::strerror(error)));
  }
  if (err_) err_->writer.watch(poller);
}

bool Console::drained() const {
  return out_.writer.backlog() == 0 && (!err_ || err_->writer.backlog() == 0);
}

}  // namespace allstep::launcher
