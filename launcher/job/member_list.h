#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/job/job_spec.h"

namespace allstep::launcher {

using NodeId = long;

/// Addresses a message to every node.
inline constexpr NodeId kAllNodes = -1;

using Outbox = std::vector<std::pair<NodeId, Message>>;

/// Who is in a job with --min-ranks, from one start of all workers to their end.
///
/// The members form a new group only when each of the old one has asked for it or has exited. One
/// that does neither is killed first, so no process outside the group can believe that it is in it.
class MemberList {
 public:
  /// Each replacement adds one to `restarts`.
  MemberList(const JobSpec& job, int& restarts, Outbox& outbox);

  /// Gives a node's workers their ids, and returns the first.
  int add_node(NodeId node, int workers, bool joining);
  int ids_given() const { return next_id_; }
  int size() const { return static_cast<int>(members_.size() + vacancies_.size()); }

  void receive(const MemberRequest& request, Time now);
  /// Whether the job goes on regardless. If not, it fails or ends as it does without the flag.
  bool survives(const Exit& exit);
  bool survives_without(NodeId node, const std::string& report);
  /// Has a node's workers killed, if the others can go on without them. Returns whether they can.
  bool dismiss(NodeId node);
  /// The job is ending: nobody joins any more.
  void wind_down();

  void decide(Time now);
  Time deadline() const;

  /// The id of the present group's rank 0.
  int first_id() const { return view_.ids.empty() ? 0 : view_.ids.front(); }
  bool takes_joiners() const { return !winding_down_; }
  /// Whether there will be no other group, so that what is left of the workers must be stopped.
  bool is_over() const { return view_.is_last; }
  /// How the job ends, if it has fallen below the minimum.
  std::optional<Finish> shortfall() const;
  /// Whether the job is ending because of an error in the program, which a restart would repeat.
  bool blames_program() const { return blames_program_; }

  /// What the job has failed to survive. Empty until it has.
  struct Failures {
    std::vector<Exit> exits;
    std::string node;
  };
  Failures take_fatal_failures() {
    return view_.is_last ? std::exchange(failures_, {}) : Failures();
  }

 private:
  struct Member {
    int id = 0;
    NodeId node = 0;
    int local_rank = 0;
    /// False for a joiner that is starting, or waits to be taken in.
    bool in_group = false;
    bool has_state = false;
    bool has_asked = false;
    /// It has asked from the start of its program, which then has nothing to save or to pass on.
    bool is_starting = false;
    bool is_done = false;
    bool given_up = false;
    /// The member is given up because its node leaves, through no fault of its own.
    bool dismissed = false;
    bool turned_away = false;
    /// Until then the joiner is taken to be starting. Unset before the next decide().
    std::optional<Time> starts_until;
    Time busy_until{};
    Time suspected_at = kNever;
  };

  /// A worker's place, which is to be filled again.
  struct Vacancy {
    NodeId node = 0;
    int local_rank = 0;
    Time fill_at = kNever;
  };

  void note_regroup(Member& member, const MemberRequest& request, Time now);
  bool bears(const Member& member, const Exit& exit);
  void fail_generation(int culprit, bool died, bool timed_out);
  void note_lost_member(const Member& member);
  bool can_go_on() const;
  bool is_starting() const;
  bool is_any_done() const;
  bool is_loss_final() const;
  Time due(const Member& member) const;
  void give_up(Member& member);
  void fill_vacancies(Time now);
  void chase(Time now);
  void regroup_if_all_are_there(Time now);
  bool is_futile();
  void form_group(Time now);
  void end_if_empty();
  void close();
  void say(const std::string& text);

  const JobSpec& job_;
  int& restarts_;
  Outbox& outbox_;
  /// The members of the group come first, in the order of their ranks.
  std::vector<Member> members_;
  std::vector<Vacancy> vacancies_;
  int next_id_ = 0;
  /// How many members have exited with success.
  int finished_ = 0;
  MemberView view_;
  MemberView published_;
  Time formed_at_{};
  /// When the first member asked for the next generation, and how long it will wait.
  Time asked_at_ = kNever;
  Duration patience_{};
  Time remind_at_ = kNever;
  int futile_generations_ = 0;
  /// What has failed since the group was last formed.
  Failures failures_;
  bool lost_first_rank_ = false;
  std::optional<Exit> first_crash_;
  bool winding_down_ = false;
  bool blames_program_ = false;
};

}  // namespace allstep::launcher
