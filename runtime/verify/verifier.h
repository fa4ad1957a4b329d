#pragma once

#include <allstep/group.h>
#include <allstep/value.h>

#include <map>
#include <mutex>
#include <set>

#include "common/verification.h"
#include "runtime/verify/comparison.h"
#include "runtime/verify/draws.h"
#include "runtime/verify/forward_log.h"

namespace allstep::detail {

/// A step that has ended, as the Verifier sees it.
struct EndedStep {
  int replica = 0;          ///< Its number in the group.
  std::int64_t number = 0;  ///< Among the replica's steps, from 1.
  std::string place;
  bool applies = true;  ///< False if it is skipped.
  at::Tensor loss;
  std::vector<double> counts;
  NamedTensors gradients;  ///< Whole, and on the CPU.
  NamedTensors buffers;
};

/// A worker's part in `allstep verify`. The reference records each step, and every other run
/// reports how far its own step is from that. It then goes on with the reference's gradients, so
/// that rounding does not grow from step to step.
///
/// A process has one, since it changes LibTorch's operators and ends the process.
class Verifier {
 public:
  /// Null unless `allstep verify` has started this process.
  static Verifier* active();

  /// Seeds the default generators if the program has not, alike in all runs but not on all ranks.
  /// Returns the seed if it has done so.
  std::optional<std::uint64_t> seed_if_unseeded() const;
  /// What a batch size for each rank must be multiplied by, for all runs to have the same batches.
  int batch_factor() const { return trial_.ranks / trial_.size(); }
  /// A rank's positions in a global batch, in place of what the program's options would give it.
  std::vector<std::int64_t> split(std::int64_t samples, int rank, int ranks, bool by_turns);
  /// An empty directory that takes the place of one for the job's checkpoints.
  Path in_place_of(const Path& checkpoints) const;

  Draws& draws() { return draws_; }
  ForwardLog& forward() { return forward_; }
  /// Reports each name once.
  void note(const Observation& observation);
  /// Ends the process.
  [[noreturn]] void give_up(const std::string& reason);

  /// For a new replica. In the control run, this moves its weights by a rounding error.
  void begin_replica(const Group& group, int replica, const NamedTensors& parameters);
  /// For a replica whose parameters may have changed.
  void follow_replica(int replica, const NamedTensors& parameters);
  /// Collective. Returns the step as the reference had it, or nothing in the reference itself.
  std::optional<StepRecord> end_step(const Group& group, const EndedStep& step, const Call& call);
  /// Collective. Ends the process if the step was the last one to verify.
  void stop_if_done(const Group& group, const Call& call);

 private:
  explicit Verifier(Trial trial);

  StepRecord describe(const Group& group, const EndedStep& step, const Call& call);
  bool is_last(const EndedStep& step, bool overflowed);
  std::optional<StepRecord> load_record(int step) const;

  const Trial trial_;
  Draws draws_;
  ForwardLog forward_;
  Comparison comparison_;
  std::map<int, NamedTensors> parameters_;  ///< By replica.
  std::map<int, int> finite_steps_;         ///< By replica.
  int steps_ = 0;                           ///< Of all replicas.
  int overflows_ = 0;
  bool is_done_ = false;
  std::optional<StepRecord> expected_;  ///< The reference's next step.

  std::mutex notes_mutex_;
  std::set<std::pair<Observation::Kind, std::string>> noted_;
};

}  // namespace allstep::detail
