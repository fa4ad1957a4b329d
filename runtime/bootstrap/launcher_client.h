#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "collectives/members.h"
#include "common/member_protocol.h"
#include "common/socket.h"

namespace allstep::detail {

/// A worker's connection to the launcher of a job with --min-ranks. A thread listens, so that a
/// peer's death ends this process's collectives whatever they wait for.
class LauncherClient {
 public:
  LauncherClient(const std::string& address, int own_id, Seconds timeout);
  LauncherClient(const LauncherClient&) = delete;
  LauncherClient& operator=(const LauncherClient&) = delete;
  ~LauncherClient();

  void send(const MemberRequest& request) const { status_.send(request.as_report()); }

  bool joiner_waits() const;

  /// Waits up to `limit` for a view that is `wanted`.
  std::optional<MemberView> await(const std::function<bool(const MemberView&)>& wanted,
                                  Seconds limit) const;

  /// An abort signal that is raised when this generation fails. An earlier one is never raised
  /// again.
  std::shared_ptr<AbortSignal> watch(int generation);
  /// Until this is called, the end of the job raises that abort signal too: the others may never
  /// come.
  void note_connected();

 private:
  void listen();
  /// Returns whether there was one.
  bool take_views();
  void raise_if_failed() const;

  int own_id_;
  StatusChannel status_;
  net::Socket socket_;
  net::Wakeup wakeup_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  MemberView view_;
  int watched_generation_ = 0;
  std::shared_ptr<AbortSignal> abort_signal_;
  bool connecting_ = false;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace allstep::detail
