#include "launcher/job/member_list.h"

#include <algorithm>
#include <chrono>
#include <csignal>

#include "launcher/job/cause.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// How long a rank that is blamed for a timeout gets to say that it was waiting for another.
constexpr Duration kTimeToAnswer = 1s;
/// How long a rank that has closed its group gets to show by its exit code whether it has failed.
constexpr Duration kTimeToExit = 10s;
/// A replacement starts this much later, to leave the cores to the survivors while they regroup.
constexpr Duration kReplacementDelay = 200ms;
/// A joiner has this long to start, beyond the time that any member has to answer.
constexpr Duration kTimeToStart = 20s;
constexpr Duration kSlowRegrouping = 30s;
/// How often in a row a group may fail with nobody lost.
constexpr int kMostFutileGenerations = 2;

std::string count_ranks(std::size_t count) {
  return concat(count, count == 1 ? " rank" : " ranks");
}

/// Whether a worker has ended as it does when the launcher asks it to, and was not lost meanwhile.
bool has_obeyed(const Exit& exit) {
  return exit.asked && !exit.frozen &&
         (exit.ended_by_launcher || exit.code == signal_code(SIGTERM) ||
          classify(exit) == Ending::Error);
}

}  // namespace

MemberList::MemberList(const JobSpec& job, int& restarts, Outbox& outbox)
    : job_(job), restarts_(restarts), outbox_(outbox) {}

int MemberList::add_node(NodeId node, int workers, bool joining) {
  for (int local_rank = 0; local_rank < workers; ++local_rank) {
    members_.push_back({.id = next_id_++,
                        .node = node,
                        .local_rank = local_rank,
                        .in_group = !joining,
                        .has_state = !joining});
  }
  return next_id_ - workers;
}

void MemberList::receive(const MemberRequest& request, Time now) {
  const auto member = std::ranges::find(members_, request.rank, &Member::id);
  if (member == members_.end() || member->given_up) return;
  member->has_state = member->has_state || (member->in_group && request.has_state);
  if (request.kind == MemberRequest::kRegroup || request.kind == MemberRequest::kStart) {
    note_regroup(*member, request, now);
  } else if (request.kind == MemberRequest::kExtend) {
    member->busy_until = now + Duration(request.wait_ms);
  } else if (request.kind == MemberRequest::kDone && member->in_group && member->has_state) {
    member->is_done = true;
  } else if (request.kind == MemberRequest::kTurnedAway && !member->in_group) {
    member->turned_away = true;
  }
}

void MemberList::note_regroup(Member& member, const MemberRequest& request, Time now) {
  if (member.turned_away) return give_up(member);
  // A worker repeats its request, so a copy may arrive after the view that answers it.
  if (member.has_asked || (member.in_group && request.generation != view_.generation)) return;
  member.has_asked = true;
  if (!member.in_group) return;
  member.is_starting = request.kind == MemberRequest::kStart;
  if (asked_at_ == kNever) {
    asked_at_ = now;
    patience_ = Duration(request.wait_ms);
    remind_at_ = now + kSlowRegrouping;
  }
  if (request.culprit < 0) return;
  fail_generation(request.culprit, /*died=*/false, request.timed_out);
  const auto suspect = std::ranges::find(members_, request.culprit, &Member::id);
  if (request.timed_out && suspect != members_.end())
    suspect->suspected_at = std::min(suspect->suspected_at, now);
}

void MemberList::fail_generation(int culprit, bool died, bool timed_out) {
  if (view_.culprit >= 0) return;
  view_.culprit = culprit;
  view_.culprit_died = died;
  view_.timed_out = timed_out;
}

bool MemberList::survives(const Exit& exit) {
  const auto found = std::ranges::find(members_, exit.rank, &Member::id);
  if (found == members_.end()) return false;
  const Member member = *found;
  members_.erase(found);
  if (member.in_group && member.has_state) {
    if (bears(member, exit)) return true;
    if (exit.code != 0) close();
    return false;
  }
  // However a joiner ends, the job has lost nothing.
  if (member.in_group) note_lost_member(member);
  if (winding_down_ || member.dismissed) return true;
  say(concat("before it had joined, ", describe({exit})));
  // The next replacement would read the same files, and end in the same way.
  if (exit.code == 0 || exit.code == kUsageCode || member.turned_away) return true;
  vacancies_.push_back({member.node, member.local_rank});
  return true;
}

bool MemberList::bears(const Member& member, const Exit& exit) {
  if (view_.is_last) return false;
  const bool saved = view_.too_few && (exit.code == kTooFewRanksCode || exit.code == kSavedCode);
  if (!saved && !member.given_up && has_obeyed(exit)) return false;
  if (exit.code == 0 || saved) {
    ++finished_;
    wind_down();
    return true;
  }
  const Ending ending = classify(exit);
  if (ending == Ending::Error) {
    blames_program_ = failures_.exits.empty() && failures_.node.empty();
    if (!blames_program_ && !job_.own_program) {
      say(concat("rank ", member.id, " has ended instead of going on; under --min-ranks a program ",
                 "must recover from a PeerError"));
    }
    return false;
  }
  if (ending == Ending::Crash && first_crash_) {
    say("a second rank has crashed, so the program is taken to be at fault");
    blames_program_ = true;
    failures_ = {.exits = {*first_crash_}};
    return false;
  }
  if (ending == Ending::Crash) first_crash_ = exit;
  if (!can_go_on()) return false;
  note_lost_member(member);
  failures_.exits.push_back(exit);
  if (member.dismissed) return true;
  say(describe({exit}));
  if (!winding_down_) vacancies_.push_back({member.node, member.local_rank});
  return true;
}

bool MemberList::survives_without(NodeId node, const std::string& report) {
  bool matters = false;
  for (const Member& member : members_) {
    if (member.node != node || !member.in_group || member.is_done) continue;
    matters = true;
    note_lost_member(member);
  }
  std::erase_if(members_, [&](const Member& member) { return member.node == node; });
  std::erase_if(vacancies_, [&](const Vacancy& vacancy) { return vacancy.node == node; });
  if (matters && !can_go_on()) {
    close();
    return false;
  }
  say(report);
  if (matters && failures_.node.empty()) failures_.node = report;
  return true;
}

bool MemberList::dismiss(NodeId node) {
  const auto staying = std::ranges::count_if(members_, [&](const Member& member) {
    return member.node != node && member.has_state && !member.given_up;
  });
  if (staying < job_.min_ranks || view_.generation == 0 || winding_down_) return false;
  std::erase_if(vacancies_, [&](const Vacancy& vacancy) { return vacancy.node == node; });
  for (Member& member : members_) {
    if (member.node != node) continue;
    member.dismissed = true;
    give_up(member);
  }
  return true;
}

void MemberList::note_lost_member(const Member& member) {
  if (!member.is_done && (view_.ids.empty() || first_id() == member.id)) lost_first_rank_ = true;
  fail_generation(member.id, /*died=*/true, /*timed_out=*/false);
}

bool MemberList::can_go_on() const {
  // A program that has not spoken up may know nothing of allstep, and would wait in vain.
  const bool is_known = view_.generation > 0 || asked_at_ != kNever || job_.own_program;
  return is_known && !view_.is_last &&
         (finished_ > 0 || std::ranges::any_of(members_, &Member::in_group));
}

bool MemberList::is_starting() const {
  return view_.generation == 0 || std::ranges::any_of(members_, &Member::is_starting);
}

bool MemberList::is_any_done() const { return std::ranges::any_of(members_, &Member::is_done); }

// Once a rank has left the group, nobody can take over what a lost one had to do after training.
// The trainer has no such work, and a job below the minimum only saves.
bool MemberList::is_loss_final() const {
  return (finished_ > 0 || is_any_done()) && !job_.own_program && !view_.too_few &&
         !(failures_.exits.empty() && failures_.node.empty());
}

void MemberList::wind_down() {
  winding_down_ = true;
  vacancies_.clear();
  for (Member& member : members_) {
    if (!member.in_group) give_up(member);
  }
}

void MemberList::close() {
  view_.is_last = true;
  wind_down();
}

void MemberList::give_up(Member& member) {
  if (!std::exchange(member.given_up, true)) outbox_.emplace_back(member.node, Kill{member.id});
}

void MemberList::decide(Time now) {
  if (!view_.is_last) {
    fill_vacancies(now);
    for (Member& member : members_) {
      if (!member.in_group && !member.starts_until) member.starts_until = now + kTimeToStart;
    }
    if (asked_at_ != kNever) chase(now);
    if (asked_at_ != kNever) regroup_if_all_are_there(now);
    end_if_empty();
  }
  const auto waits = [](const Member& member) {
    return !member.in_group && member.has_asked && !member.given_up;
  };
  // A first group that is too small regroups at its first commit, and waits for joiners there.
  const bool lacks_ranks =
      view_.generation > 0 && !winding_down_ && std::ssize(view_.ids) < job_.min_ranks;
  view_.joiner_waits = lacks_ranks || std::ranges::any_of(members_, waits);
  if (view_ == published_) return;
  published_ = view_;
  outbox_.emplace_back(kAllNodes, view_);
}

Time MemberList::deadline() const {
  if (view_.is_last) return kNever;
  Time first = remind_at_;
  for (const Vacancy& vacancy : vacancies_) first = std::min(first, vacancy.fill_at);
  for (const Member& member : members_) first = std::min(first, due(member));
  return first;
}

Time MemberList::due(const Member& member) const {
  if (asked_at_ == kNever || member.has_asked || member.given_up) return kNever;
  if (member.is_done) return asked_at_ + std::min(kTimeToExit, patience_);
  if (member.suspected_at != kNever) return member.suspected_at + kTimeToAnswer;
  const auto is_absent = [](const Member& other) { return other.in_group && !other.has_asked; };
  // A joiner is late only when the group waits for nothing else.
  if (!member.in_group && std::ranges::any_of(members_, is_absent)) return kNever;
  const Time started = member.in_group ? Time() : member.starts_until.value_or(Time());
  return std::max({asked_at_, member.busy_until, started}) + patience_;
}

void MemberList::fill_vacancies(Time now) {
  const auto left = static_cast<std::size_t>(std::max(job_.max_restarts - restarts_, 0));
  if (vacancies_.size() > left) vacancies_.resize(left);
  std::erase_if(vacancies_, [&](Vacancy& vacancy) {
    // A member that is done shows by its exit whether the job is ending.
    vacancy.fill_at = is_any_done() ? kNever : std::min(vacancy.fill_at, now + kReplacementDelay);
    if (now < vacancy.fill_at) return false;
    members_.push_back({.id = next_id_, .node = vacancy.node, .local_rank = vacancy.local_rank});
    outbox_.emplace_back(vacancy.node, Replace{next_id_++, vacancy.local_rank, ++restarts_});
    return true;
  });
}

void MemberList::chase(Time now) {
  std::vector<int> absent;
  for (Member& member : members_) {
    if (!member.in_group || member.has_asked) continue;
    if (now < due(member)) {
      absent.push_back(member.id);
    } else if (member.is_done) {
      member.has_asked = true;  // A member that is done is never waited for again.
      wind_down();
    } else {
      give_up(member);
    }
  }
  if (now < remind_at_) return;
  remind_at_ = kNever;
  if (!absent.empty())
    say(concat("the other ranks are waiting for ", count_ranks(absent.size()), ": ",
               abridge(absent)));
}

void MemberList::regroup_if_all_are_there(Time now) {
  int lacking = job_.min_ranks - finished_;
  auto coming = std::ssize(vacancies_);
  bool has_holder = false;
  for (const Member& member : members_) {
    if (member.in_group && (!member.has_asked || member.given_up)) return;
    if (member.given_up) continue;
    has_holder = has_holder || (member.has_state && !member.is_done);
    lacking -= member.has_asked;
    coming += !member.has_asked;
  }
  if (is_loss_final()) return close();
  if (!has_holder) {
    wind_down();
    for (Member& member : members_) {
      if (!member.has_state) give_up(member);
    }
    return;
  }
  if (lacking > 0 && lacking <= coming) {
    // Joiners repeat the start of the program by what the first group has done there.
    if (is_starting()) return form_group(now);
    for (Member& member : members_) {
      if (now >= due(member)) give_up(member);
    }
    return;
  }
  if (lacking > 0 && is_starting()) return close();
  if (is_futile()) return;
  view_.too_few = view_.too_few || lacking > 0;
  if (view_.too_few) wind_down();
  form_group(now);
}

bool MemberList::is_futile() {
  const auto in_group = std::ranges::count_if(
      members_, [](const Member& member) { return member.in_group && !member.is_done; });
  const bool in_vain = view_.culprit >= 0 && in_group == std::ssize(view_.ids);
  const bool lasted = asked_at_ - formed_at_ > 4 * patience_;
  futile_generations_ = !in_vain ? 0 : lasted ? 1 : futile_generations_ + 1;
  if (futile_generations_ <= kMostFutileGenerations) return false;
  futile_generations_ = 0;
  bool has_joiners = false;
  for (Member& member : members_) {
    if (!member.in_group || member.has_state) continue;
    has_joiners = true;
    give_up(member);
  }
  say(has_joiners ? "the group keeps failing to take in its joiners, which are given up"
                  : "the group keeps failing, though no rank has been lost");
  if (!has_joiners) close();
  return true;
}

void MemberList::form_group(Time now) {
  const bool is_first = is_starting();
  std::vector<int> joined;
  for (Member& member : members_) {
    if (member.in_group || !member.has_asked || member.given_up || is_first) continue;
    member.in_group = true;
    joined.push_back(member.id);
  }
  std::ranges::stable_sort(
      members_, {}, [](const Member& member) { return !member.in_group + !member.has_state; });
  const bool is_news = !is_first || view_.culprit >= 0;
  view_ = {.generation = view_.generation + 1, .too_few = view_.too_few};
  for (Member& member : members_) {
    if (!member.in_group || member.is_done) continue;
    view_.ids.push_back(member.id);
    view_.first_joiner += member.has_state;
    member.has_asked = false;
    member.suspected_at = kNever;
  }
  formed_at_ = now;
  asked_at_ = remind_at_ = kNever;
  failures_ = {};
  lost_first_rank_ = false;
  if (view_.too_few) {
    say(concat("too few to go on; saving with ", count_ranks(view_.ids.size())));
  } else if (is_news) {
    say(concat("going on with ", count_ranks(view_.ids.size()), ": ", abridge(view_.ids),
               joined.empty() ? "" : "; new: ", abridge(joined)));
  }
}

void MemberList::end_if_empty() {
  if (std::ranges::any_of(members_, &Member::in_group)) return;
  // The first rank has duties of its own, and nobody has taken them over.
  if (finished_ > 0 && !lost_first_rank_ && !is_loss_final()) failures_ = {};
  close();
}

std::optional<Finish> MemberList::shortfall() const {
  if (!view_.too_few) return std::nullopt;
  return Finish{kTooFewRanksCode, concat("the job has stopped with ", count_ranks(view_.ids.size()),
                                         " left, below --min-ranks ", job_.min_ranks)};
}

void MemberList::say(const std::string& text) { outbox_.emplace_back(kAllNodes, Note{text}); }

}  // namespace allstep::launcher
