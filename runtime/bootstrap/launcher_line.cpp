#include "runtime/bootstrap/launcher_line.h"

#include <allstep/error.h>

#include <algorithm>
#include <utility>

#include "collectives/setup_error.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

PeerError loss_error(const MemberView& view, int own_id) {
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

LauncherLine::LauncherLine(const std::string& address, int own_id, Seconds timeout)
    : own_id_(own_id), link_(net::Link::connect(address, 0, timeout)) {
  for (Deadline deadline(timeout); !take_views(); link_.wait(Seconds(0.1))) {
    if (!link_.open() || deadline.has_passed())
      throw Error(concat("rank ", own_id, " gets no answer from its launcher at ", address));
  }
  if (std::ranges::find(view_.ids, own_id) != view_.ids.end()) {
    throw SetupError(concat("rank ", own_id,
                            " has made its group already; under --min-ranks there is one "
                            "for each worker, so pass the first one on, or split() it"));
  }
  thread_ = std::jthread([this] { listen(); });
}

LauncherLine::~LauncherLine() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  bell_.ring();
}

void LauncherLine::listen() {
  constexpr Seconds kHour{3600};
  for (bool over = false; !over; changed_.notify_all()) {
    link_.wait(kHour, &bell_);
    const std::lock_guard lock(mutex_);
    take_views();
    if (!link_.open()) view_.is_last = true;
    raise_if_failed();
    over = closing_ || !link_.open();
  }
}

bool LauncherLine::take_views() {
  bool any = false;
  for (; auto view = MemberView::take(link_.inbox()); any = true) view_ = std::move(*view);
  return any;
}

void LauncherLine::raise_if_failed() const {
  if (!alarm_ || alarm_->is_raised()) return;
  if (watched_generation_ == 0 || view_.generation != watched_generation_) return;
  if (view_.culprit >= 0) {
    alarm_->raise(std::make_exception_ptr(loss_error(view_, own_id_)));
  } else if (view_.is_last && connecting_) {
    alarm_->raise(std::make_exception_ptr(
        Error(concat("the job has ended while rank ", own_id_, " connected to the others"))));
  }
}

bool LauncherLine::joiner_waits() const {
  const std::lock_guard lock(mutex_);
  return view_.joiner_waits;
}

std::optional<MemberView> LauncherLine::await(const std::function<bool(const MemberView&)>& wanted,
                                              Seconds limit) const {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, limit, [&] { return wanted(view_); })) return std::nullopt;
  return view_;
}

std::shared_ptr<Alarm> LauncherLine::watch(int generation) {
  const std::lock_guard lock(mutex_);
  watched_generation_ = generation;
  connecting_ = true;
  alarm_ = std::make_shared<Alarm>();
  raise_if_failed();
  return alarm_;
}

void LauncherLine::note_connected() {
  const std::lock_guard lock(mutex_);
  connecting_ = false;
}

}  // namespace allstep::detail
