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
#include "common/net.h"

namespace allstep::detail {

/// A worker's line to the launcher of a job with --min-ranks. A thread listens, so that a loss ends
/// this process's collectives whatever they wait for.
class LauncherLine {
 public:
  LauncherLine(const std::string& address, int own_id, Seconds timeout);
  LauncherLine(const LauncherLine&) = delete;
  LauncherLine& operator=(const LauncherLine&) = delete;
  ~LauncherLine();

  void send(const MemberRequest& request) const { status_.send(request.as_report()); }

  bool joiner_waits() const;

  /// Waits up to `limit` for a view that is `wanted`.
  std::optional<MemberView> await(const std::function<bool(const MemberView&)>& wanted,
                                  Seconds limit) const;

  /// An alarm that is raised when this generation fails. The one before is no longer tended.
  std::shared_ptr<Alarm> watch(int generation);
  /// Until this is called, the end of the job raises that alarm too: the others may never come.
  void note_connected();

 private:
  void listen();
  /// Returns whether there was one.
  bool take_views();
  void raise_if_failed() const;

  int own_id_;
  StatusChannel status_;
  net::Link link_;
  net::Bell bell_;
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  MemberView view_;
  int watched_generation_ = 0;
  std::shared_ptr<Alarm> alarm_;
  bool connecting_ = false;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace allstep::detail
