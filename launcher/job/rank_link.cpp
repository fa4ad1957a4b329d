// The link of a launcher that mpirun started for one rank. mpirun ends the job when the first of
// these fails, and returns that one's code, so those that are not the cause hold back.

#include "launcher/job/cause.h"
#include "launcher/job/link.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

/// mpirun takes up to three seconds to get round to the ranks on other hosts.
constexpr Duration kHoldBack = 8s;

class RankLink final : public CoordinatorLink {
 public:
  explicit RankLink(const JobSpec& job) : job_(job) {}

  void send(const Message& message) override {
    if (const auto* exit = std::get_if<Exit>(&message)) {
      exit_ = *exit;
    } else if (std::holds_alternative<Idle>(message)) {
      const auto blame = find_blame(exit_);
      const bool waits = (blame && !blame->timed_out) || rank_zero_reports();
      finish_at_ = Clock::now() + (waits && !leaving_ ? kHoldBack : 0s);
    } else if (std::holds_alternative<Leaving>(message)) {
      leaving_ = true;
      if (finish_at_ != kNever) finish_at_ = Time();
    }
  }

  void watch(Poller& poller) override { poller.wake_at(started_ ? finish_at_ : Time()); }

  std::vector<Message> receive(const Poller& /*poller*/) override {
    if (!std::exchange(started_, true)) return {job_.placement};
    if (Clock::now() < finish_at_) return {};
    const bool silent =
        exit_.code == 0 || exit_.code == kSavedCode || leaving_ || explains_itself();
    return {Finish{exit_.code, silent ? "" : report()}};
  }

 private:
  bool explains_itself() const { return job_.own_program && exit_.code == kUsageCode; }

  /// Only rank 0 explains bad input, or a failure that all ranks share, such as divergence.
  bool rank_zero_reports() const {
    const bool wordless = job_.own_program && exit_.code == 1 && exit_.stderr_tail.empty();
    return exit_.rank != 0 && (explains_itself() || wordless);
  }

  std::string report() const {
    const auto blame = find_blame(exit_);
    if (!blame || !blame->rank) return describe({exit_});
    return concat("rank ", *blame->rank, blame->timed_out ? " did not answer" : " went away", "; ",
                  describe({exit_}));
  }

  const JobSpec& job_;
  bool started_ = false;
  bool leaving_ = false;
  Exit exit_;
  Time finish_at_ = kNever;
};

}  // namespace

std::unique_ptr<CoordinatorLink> make_rank_link(const JobSpec& job) {
  return std::make_unique<RankLink>(job);
}

}  // namespace allstep::launcher
