#include "launcher/logs/stream.h"

#include <fcntl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long an unfinished line is held back: enough for the rest of one that is written in
/// pieces, and too short for the eye.
constexpr Duration kPreviewDelay = 30ms;
constexpr std::size_t kTailBytes = 8192;

std::optional<Pipe> make_pseudo_terminal() {
  FileDescriptor reader(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  std::array<char, 64> name{};
  if (!reader || unlockpt(reader.get()) != 0 ||
      ptsname_r(reader.get(), name.data(), name.size()) != 0) {
    return std::nullopt;
  }
  FileDescriptor writer(::open(name.data(), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios settings{};
  if (!writer || tcgetattr(writer.get(), &settings) != 0) return std::nullopt;
  settings.c_oflag &= ~OPOST;  // The real terminal turns \n into \r\n.
  tcsetattr(writer.get(), TCSANOW, &settings);
  return Pipe{std::move(reader), std::move(writer)};
}

}  // namespace

Stream::Stream(Route route, Console& console)
    : route_(std::move(route)),
      console_(console),
      outlet_(console.outlet(route_.kind)),
      line_{.prefix = route_.prefix} {}

FileDescriptor Stream::open() {
  std::optional<Pipe> pipe;
  if (route_.shown && !route_.file && outlet_.screen.terminal()) {
    pipe = make_pseudo_terminal();
  }
  if (!pipe) pipe = make_pipe();
  source_ = std::move(pipe->read);
  set_nonblocking(source_.get());
  follow_window();
  return std::move(pipe->write);
}

void Stream::follow_window() {
  if (!outlet_.screen.terminal()) return;
  winsize window = console_.window(route_.kind);
  // A bar that fills the width would wrap behind the prefix.
  if (window.ws_col > route_.prefix.size()) window.ws_col -= route_.prefix.size();
  ioctl(source_.get(), TIOCSWINSZ, &window);
}

void Stream::show(bool shown) {
  if (route_.shown && !shown) release_line();
  route_.shown = shown;
}

Time Stream::preview_time() const {
  if (!route_.shown || line_.text.empty() || outlet_.full()) return kNever;
  const bool terminal = outlet_.screen.terminal();
  if (fresh_since_ != kNever)
    return terminal || has_frames_ ? fresh_since_ + kPreviewDelay : kNever;
  // A bar that gave way to another's lines comes back below them.
  return terminal && !outlet_.screen.has_unfinished_line() ? Time() : kNever;
}

void Stream::watch(Poller& poller) const {
  if (!route_.shown || !outlet_.full()) poller.watch(source_.get());
  poller.wake_at(preview_time());
}

void Stream::advance(const Poller& poller) {
  if (poller.ready(source_.get())) read_once();
  if (const Time time = preview_time(); time != kNever && time <= Clock::now()) {
    outlet_.screen.preview(line_);
    outlet_.flush();
    fresh_since_ = kNever;
  }
}

void Stream::catch_up() {
  // Bounded, since a process that the worker left behind may go on writing.
  for (int reads = 0; reads < 64 && read_once();) ++reads;
}

void Stream::close() {
  catch_up();
  source_ = {};
  release_line();
  outlet_.screen.forget(line_);
}

bool Stream::read_once() {
  if (!source_) return false;
  std::array<char, 1 << 15> buffer;
  const auto count = read(source_.get(), buffer.data(), buffer.size());
  if (count > 0) {
    add({buffer.data(), static_cast<std::size_t>(count)});
  } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
    source_ = {};
    release_line();
  }
  return count > 0;
}

void Stream::add(std::string_view bytes) {
  if (route_.file) route_.file->append(bytes);
  if (route_.kind == Stderr) {
    tail_ += bytes.substr(bytes.size() - std::min(bytes.size(), kTailBytes));
    tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
  }
  if (!route_.shown && !route_.filtered_file) return;
  for (auto end = bytes.find('\n'); end != std::string_view::npos; end = bytes.find('\n')) {
    line_.text += bytes.substr(0, end);
    finish_line();
    bytes.remove_prefix(end + 1);
  }
  if (!bytes.empty()) {
    line_.text += bytes;
    has_frames_ = has_frames_ || contains(bytes, "\r");
    fresh_since_ = std::min(fresh_since_, Clock::now());
    if (line_.text.size() > kLongestLine) release_line();
  }
  outlet_.flush();
}

void Stream::finish_line() {
  copy_if_filtered();
  const bool echo =
      route_.merge_echoes && line_.shown == 0 && console_.is_echo(route_.rank, line_.text);
  if (route_.shown && !echo) outlet_.screen.finish(line_);
  line_.text.clear();
  fresh_since_ = kNever;
  has_frames_ = false;
}

void Stream::release_line() {
  copy_if_filtered();
  if (route_.shown) outlet_.screen.release(line_);
  line_.text.clear();
  outlet_.flush();
}

void Stream::copy_if_filtered() const {
  const auto matches = [&](const std::string& filter) { return contains(line_.text, filter); };
  if (route_.filtered_file && std::ranges::any_of(route_.filters, matches)) {
    route_.filtered_file->append(route_.prefix + line_.text + '\n');
  }
}

}  // namespace allstep::launcher
