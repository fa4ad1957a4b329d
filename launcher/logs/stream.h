#pragma once

#include <memory>
#include <string>

#include "launcher/logs/console.h"
#include "launcher/logs/log_folder.h"
#include "launcher/process/posix.h"

namespace allstep::launcher {

/// Carries one worker's stdout or stderr to the console and to files.
class Stream {
 public:
  /// A longer line is passed on in pieces.
  static constexpr std::size_t kLongestLine = 1 << 20;

  struct Route {
    StreamKind kind = Stdout;
    /// The rank whose output this is. -1: all ranks, through mpirun.
    int rank = 0;
    bool shown = true;
    bool merge_echoes = false;
    std::string prefix;
    std::unique_ptr<LogFile> file;
    /// Gets the lines that hold one of the filters.
    std::shared_ptr<LogFile> filtered_file;
    Words filters;
  };

  Stream(Route route, Console& console);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// The end for the worker: a pseudo-terminal if the output goes to a terminal and to no file.
  FileDescriptor open();

  void watch(Poller& poller) const;
  void advance(const Poller& poller);
  /// Reads what a worker that has ended left behind, even if the console is full.
  void catch_up();
  /// Passes on all that is left.
  void close();
  void follow_window();
  /// Sets whether the console gets the stream from now on.
  void show(bool shown);

  /// The last few thousand bytes.
  const std::string& tail() const { return tail_; }

 private:
  /// Returns whether there was anything to read.
  bool read_once();
  void add(std::string_view bytes);
  void finish_line();
  void release_line();
  void copy_if_filtered() const;
  Time preview_time() const;

  Route route_;
  Console& console_;
  Outlet& outlet_;
  FileDescriptor source_;
  Screen::Line line_;
  /// Since when the line has had text that was never shown.
  Time fresh_since_ = kNever;
  bool has_frames_ = false;
  std::string tail_;
};

}  // namespace allstep::launcher
