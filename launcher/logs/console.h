#pragma once

#include <sys/ioctl.h>

#include <array>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "launcher/logs/screen.h"
#include "launcher/logs/writer.h"

namespace allstep::launcher {

enum StreamKind { Stdout, Stderr };

/// The launcher's stdout or stderr.
struct Outlet {
  Outlet(int descriptor, bool terminal)
      : descriptor(descriptor), screen(terminal), writer(descriptor) {}

  /// Whether the reader is so far behind that workers should wait for it.
  bool full() const { return writer.backlog() > std::size_t{256} << 10; }
  void flush() { writer.write(screen.take()); }

  int descriptor;
  Screen screen;
  Writer writer;
};

/// Where the user sees the job. None of its calls blocks.
class Console {
 public:
  /// `columns` overrides what stdout and stderr seem to be: a terminal so wide, or none if 0.
  explicit Console(std::optional<int> columns = {});

  Outlet& outlet(StreamKind kind) { return kind == Stderr && err_ ? *err_ : out_; }
  winsize window(StreamKind kind);

  /// Prints "allstep: <message>" to stderr.
  void say(std::string_view message);
  /// Whether another rank was lately the first to print this line. Rank -1 is always another.
  bool is_echo(int rank, std::string_view line);
  void forget_echoes() { first_printers_.clear(); }

  void watch(Poller& poller);
  bool drained() const;

 private:
  std::optional<int> columns_;
  Outlet out_;
  /// Absent if stdout and stderr go to the same place, where lines must not run into each other.
  std::optional<Outlet> err_;
  std::unordered_map<std::size_t, int> first_printers_;
  bool write_error_told_ = false;
};

}  // namespace allstep::launcher
