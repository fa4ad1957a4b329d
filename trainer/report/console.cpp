#include "trainer/report/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "common/host.h"
#include "trainer/report/text.h"

namespace allstep::trainer {
namespace {

constexpr std::chrono::milliseconds kRedraw{100};
constexpr std::chrono::seconds kPlainLine{5};

void print(std::FILE* stream, const std::string& text) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

/// The terminal's width, or 0 if that is unknown.
int terminal_columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

bool on_terminal() {
  // mpirun gives a rank a terminal without a size, even if its own output goes to a file.
  if (detail::environment_variable("OMPI_COMM_WORLD_RANK") && terminal_columns() == 0) return false;
  return ::isatty(STDOUT_FILENO) == 1 && detail::environment_variable("TERM") != "dumb";
}

}  // namespace

std::string Status::text(std::optional<int> columns) const {
  const std::string place = concat("epoch ", epoch, "/", epochs, "  ");
  const std::string rest = concat(
      columns ? "" : "step ", step, "/", steps, loss ? "  loss " + rounded_number(*loss) : "", "  ",
      rate_text(samples_per_second), " samples/s  ", duration_text(seconds_left), " left");
  if (!columns) return place + rest;
  // A line that reaches the last column wraps, and could not be drawn over. The width of the bar
  // does not follow the text's, or it would jitter.
  const std::int64_t width = std::clamp(*columns - 72, 0, 30);
  const std::int64_t filled = width * std::min(step, steps) / steps;
  const std::string bar =
      width < 5 ? "" : "[" + std::string(filled, '#') + std::string(width - filled, '.') + "] ";
  return (place + bar + rest).substr(0, *columns - 1);
}

Console::Console(bool speaks) : speaks_(speaks), terminal_(on_terminal()) {}

Console::~Console() { erase_status(); }

void Console::say(const std::string& line) {
  erase_status();
  if (speaks_) print(stdout, printable(line) + "\n");
}

void Console::warn(const std::string& line) {
  erase_status();
  if (speaks_) print(stderr, "allstep: warning: " + printable(line) + "\n");
}

void Console::show(const Status& status) {
  const int columns = terminal_columns();
  print(stdout, terminal_ ? "\r" + status.text(columns > 0 ? columns : 80) + "\x1b[K"
                          : status.text(std::nullopt) + "\n");
  status_shown_ = terminal_;
  next_status_ = std::chrono::steady_clock::now() + (terminal_ ? kRedraw : kPlainLine);
}

void Console::erase_status() {
  if (std::exchange(status_shown_, false)) print(stdout, "\r\x1b[K");
}

}  // namespace allstep::trainer
