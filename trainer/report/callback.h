#pragma once

#include <sys/types.h>

#include "common/file_descriptor.h"
#include "trainer/config/identity.h"
#include "trainer/report/json.h"

namespace allstep::trainer {

/// The Python process that follows metrics.jsonl and gives its lines to output.callback. The job
/// sends it nothing while it trains, so that nothing that a tracker does can hold up a step. The
/// other half is _allstep_installation/callback_feed.py.
class CallbackProcess {
 public:
  /// Throws an InputError if the callback's file is not there.
  static void require_file(const Config& config);
  /// Has the callback imported, and throws an InputError if that fails.
  static void check(const Config& config);

  /// A job that is `fresh`, at step 0, begins a new run unless the last one had its identity.
  CallbackProcess(const Config& config, const Identity& identity, bool fresh);
  CallbackProcess(const CallbackProcess&) = delete;
  CallbackProcess& operator=(const CallbackProcess&) = delete;
  /// A job that has stopped or failed waits only for a few seconds.
  ~CallbackProcess();

  /// Waits until the callback has had all lines, for at most output.callback_timeout. Returns
  /// false if the process has failed.
  bool finish() { return finish(timeout_); }

 private:
  CallbackProcess(const Config& config, Json request);

  void send(const Json& message) const;
  bool finish(double seconds);

  double timeout_;
  detail::FileDescriptor socket_;
  pid_t pid_ = 0;
};

}  // namespace allstep::trainer
