#pragma once

#include <allstep/value.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/comm/profiler.h"
#include "runtime/data/cursor.h"
#include "runtime/data/read_ahead_check.h"

namespace allstep::detail {

/// An iterator has handed out its first batch, or has ended.
struct PassEvent {
  bool opened = false;
  bool has_unused_batch = false;  ///< The loop has had a batch since its last step.
};

/// What the samplers of one group know in common.
struct LoopActivity {
  std::atomic<int> open_passes = 0;
  std::atomic<int> open_fixed_passes = 0;     ///< Those of them that hand out fixed micro-batches.
  std::function<void(PassEvent)> on_pass;     ///< Called in the iterator's thread, if set.
  std::atomic<Profiler*> profiler = nullptr;  ///< Null once the group is gone.
  std::atomic<bool> has_replica = false;
  /// The latest event was that an iterator which feeds the steps ran out.
  std::atomic<bool> epoch_just_ended = false;
};

/// Knows where a sampler or loader is in its data, from the cursors of its iterators. Any thread
/// may call it.
///
/// The place is the cursor that the iterator which feeds the steps had at the latest step. A peek
/// or an evaluation feeds no step, and so does not move the place. Where there are no steps to
/// follow, the place is the cursor of the latest iterator.
///
/// Each iterator reads the next epoch. It uses that epoch up by reaching its end or by feeding a
/// step, so the iterator after a peek reads the same epoch again.
class CursorTracker {
 public:
  struct Options {
    /// False for a loop whose framework says which batches are done.
    bool follows_steps = true;
    bool checks_read_ahead = true;
    std::optional<std::uint64_t> default_seed = {};  ///< Set if the user has given no seed.
    bool has_fixed_micro_batches = false;
  };

  /// How the group's other samplers were used for a step.
  struct Step {
    std::int64_t micro_batches = 0;
    int running_samplers = 0;  ///< Those of the group for which is_running() holds.
    bool has_new_batches = false;
  };

  CursorTracker(std::shared_ptr<LoopActivity> activity, Options options)
      : activity_(std::move(activity)), options_(options) {}

  /// The next iterator starts at `cursor`, and earlier epochs are empty.
  void seek(const Cursor& cursor);
  void set_epoch(std::int64_t epoch);
  /// The epochs_trained of the cursor that the job started or resumed at.
  std::int64_t first_epoch();
  /// Where an iterator over `epoch` would start.
  Cursor start_of(std::int64_t epoch) const;
  /// Whether the next iterator would take its random state from a checkpoint.
  bool repeats_an_order() const;

  /// The seed of a sampler that was given none.
  std::optional<std::uint64_t> default_seed() const;
  /// Does nothing if the user has given a seed.
  void set_default_seed(std::uint64_t seed);

  /// Says that the place will be saved, so that a loop which hides it must be refused.
  void track();
  Dict state();
  /// Takes a state, of which any field but "epoch" and "batch" may be missing.
  void load_state(const Value& state);

  /// Whether a loop that feeds steps, or is about to, is in the middle of an epoch.
  bool is_running() const;
  bool has_new_batches() const;
  /// Throws if the place is tracked, and the loop turns out to read ahead.
  void end_step(const Step& step);
  /// An exception has left the loop, so a dropped iterator does not mean that its epoch is over.
  void interrupt();
  /// Goes back to where a new process begins, as one that joins the job does.
  void start_over();

  /// What the ranks must agree on, if an iterator was used since the last call of either function.
  std::optional<Dict> describe_step(const Step& step);
  std::optional<Dict> describe_evaluation();

 private:
  friend class EpochIterator;

  /// The tracker's record of an iterator, which outlives it.
  struct Pass {
    bool is_open() const { return alive && !exhausted; }
    std::int64_t batches() const { return cursor.batch - first; }

    Cursor cursor;
    Cursor at_step;  ///< The cursor at the latest step that this pass fed.
    std::int64_t first = 0;
    std::string random_state;
    std::thread::id thread;
    std::int64_t generation = -1;  ///< The tracker's, when the pass began.

    bool alive = true;
    bool exhausted = false;
    bool loop_ended = false;  ///< The loop is known to have gone on to the end of its epoch.
    bool with_grad = false;
    bool listed = false;      ///< The caller chose the epoch, by epoch().
    bool aside = false;       ///< It leaves the rest of a resumed epoch to the training loop.
    bool fresh = false;       ///< It has handed out a batch since the last step.
    bool uncompared = false;  ///< It has handed out a batch since the ranks compared samplers.
  };
  using PassPointer = std::shared_ptr<Pass>;

  void restart(const Cursor& cursor);
  Cursor start_in(std::int64_t epoch) const;
  bool has_saved_order_for(std::int64_t epoch) const;
  void use_up_epoch(const Pass& pass);
  bool holds_resumed_rest(const Pass& pass) const;
  bool epoch_is_over(const Pass& pass, const Cursor& cursor) const;
  PassPointer latest_reader() const;
  PassPointer feeder(const Step& step) const;
  void train_on(const PassPointer& pass);
  std::optional<Dict> describe(const PassPointer& pass, bool with_position);

  const std::shared_ptr<LoopActivity> activity_;
  Options options_;
  mutable std::mutex mutex_;

  // Where the job started or resumed.
  Cursor start_;
  std::string start_random_state_;
  bool resumes_next_ = false;  ///< The next iterator reads the rest of start_'s epoch.
  bool rest_is_done_ = false;

  std::int64_t next_epoch_ = 0;
  std::int64_t generation_ = 0;  ///< Passes from before a seek() or set_epoch() use up no epoch.
  std::int64_t passes_begun_ = 0;
  std::vector<PassPointer> passes_;  ///< By their latest batch. Closed ones stay only for a while.
  PassPointer training_;             ///< The pass that fed the latest step.
  PassPointer last_closed_;          ///< Peeks aside.
  bool peeked_for_last_step_ = false;
  bool read_by_other_thread_ = false;
  bool tracked_ = false;  ///< The place was saved or loaded, or will be.
  bool in_checkpoints_ = false;
  bool lost_place_ = false;  ///< start_over() has taken the place, and nothing has restored it.
  bool first_epoch_was_read_ = false;

  // What the job has shown of its loop. A resumed job takes these from its checkpoint.
  bool feeds_steps_ = false;
  bool reads_first_epoch_ = false;
  std::int64_t breaks_at_ = -1;  ///< The batch at which the loop left the epoch before this one.
  ReadAheadCheck read_ahead_;
};

}  // namespace allstep::detail
