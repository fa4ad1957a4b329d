#include "runtime/bootstrap/launcher_client.h"

#include <allstep/error.h>

#include <algorithm>
#include <utility>

#include "collectives/setup_error.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

PeerError dead_peer_error(const MemberView& view, int own_id) {
  using Cause = PeerError::Cause;
  const Cause cause = view.culprit_died ? Cause::Died
                      : view.timed_out  ? Cause::TimedOut
                                        : Cause::Failed;
  const char* what = view.culprit_died ? " died" : view.timed_out ? " timed out" : " failed";
  return {view.culprit,
          concat("rank ", view.culprit, what, ", so rank ", own_id,
                 " must form a new group before it can go on"),
          cause};
}

}  // namespace

LauncherClient::LauncherClient(const std::string& address, int own_id, Seconds timeout)
    : own_id_(own_id), socket_(net::Socket::connect(address, 0, timeout)) {
  for (Deadline deadline(timeout); !take_views(); socket_.wait(Seconds(0.1))) {
    if (!socket_.open() || deadline.has_passed())
      throw Error(concat("rank ", own_id, " gets no answer from its launcher at ", address));
  }
  if (std::ranges::find(view_.ids, own_id) != view_.ids.end()) {
    throw SetupError(concat("rank ", own_id,
                            " has made its group already; under --min-ranks there is one "
                            "for each worker, so pass the first one on, or split() it"));
  }
  thread_ = std::jthread([this] { listen(); });
}

LauncherClient::~LauncherClient() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  wakeup_.notify();
}

void LauncherClient::listen() {
  constexpr Seconds kHour{3600};
  for (bool over = false; !over; changed_.notify_all()) {
    socket_.wait(kHour, &wakeup_);
    const std::lock_guard lock(mutex_);
    take_views();
    if (!socket_.open()) view_.is_last = true;
    raise_if_failed();
    over = closing_ || !socket_.open();
  }
}

bool LauncherClient::take_views() {
  bool any = false;
  for (; auto view = MemberView::take(socket_.inbox()); any = true) view_ = std::move(*view);
  return any;
}

void LauncherClient::raise_if_failed() const {
  if (!abort_signal_ || abort_signal_->is_raised()) return;
  if (watched_generation_ == 0 || view_.generation != watched_generation_) return;
  if (view_.culprit >= 0) {
    abort_signal_->raise(std::make_exception_ptr(dead_peer_error(view_, own_id_)));
  } else if (view_.is_last && connecting_) {
    abort_signal_->raise(std::make_exception_ptr(
        Error(concat("the job has ended while rank ", own_id_, " connected to the others"))));
  }
}

bool LauncherClient::joiner_waits() const {
  const std::lock_guard lock(mutex_);
  return view_.joiner_waits;
}

std::optional<MemberView> LauncherClient::await(
    const std::function<bool(const MemberView&)>& wanted, Seconds limit) const {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, limit, [&] { return wanted(view_); })) return std::nullopt;
  return view_;
}

std::shared_ptr<AbortSignal> LauncherClient::watch(int generation) {
  const std::lock_guard lock(mutex_);
  watched_generation_ = generation;
  connecting_ = true;
  abort_signal_ = std::make_shared<AbortSignal>();
  raise_if_failed();
  return abort_signal_;
}

void LauncherClient::note_connected() {
  const std::lock_guard lock(mutex_);
  connecting_ = false;
}

}  // namespace allstep::detail
