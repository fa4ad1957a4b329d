#pragma once

#include <allstep/detail/stateful.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/data/dealer.h"
#include "runtime/data/ledger.h"

namespace allstep::detail {

/// Where a sampler and its copies are in the data. Any thread may call it.
///
/// A pass uses up its epoch once it has been read to its end or has fed a step. Until then the next
/// pass is of the same epoch, so a look at a batch changes nothing.
class SamplerProgress {
 public:
  /// Without a group it hears of no steps, so every pass counts and the user gives the position.
  SamplerProgress(const Batching& batching, const Members& members, bool shares_by_id,
                  bool in_group)
      : batching_(batching), in_group_(in_group), dealer_(batching, members, shares_by_id) {}

  const Batching& batching() const { return batching_; }
  Dealer& dealer() { return dealer_; }

  void seek(std::int64_t batches);
  void set_epoch(std::int64_t epoch);
  std::int64_t first_epoch() const;
  /// epoch * steps + batch of what the next pass would give first.
  std::int64_t next_position() const;

  /// Notes that an epoch is handed out whole, and returns how many batches it leaves out.
  std::int64_t list(std::int64_t epoch);

  /// The time at which an iterator is made, which begin() wants to know.
  std::int64_t now();
  /// A pass that a loader has `restored` may be dropped unread, and runs beside no other.
  std::shared_ptr<Pass> begin(Pass::Kind kind, std::int64_t made_at, bool restored);
  void take(Pass& pass);
  void end(Pass& pass);
  void close(Pass& pass);

  /// Whether a pass that is under way has given a batch since the last step.
  bool running() const;
  /// What the ranks must agree on, if the sampler was used since the last call.
  /// `running_samplers` are those of the group for which running() holds.
  std::optional<Dict> in_use_for_step(int running_samplers);
  std::optional<Dict> in_use_for_evaluation();
  /// Returns whether this sampler has fed the step.
  bool end_step(const StepRecord& step, int running_samplers);
  /// Another sampler has fed a step.
  void passed_over();

  void save(StateWriter& writer) const;
  void load(const StateReader& reader);

  /// Remembers the place. After an epoch's last batch that is still within the epoch, so that what
  /// the loop does between epochs is done again after rewind().
  void mark(std::int64_t claimed);
  void rewind();
  /// Goes back to where a new process begins, as one that joins the job is.
  void start_over();

 private:
  struct Mark {
    Place place;
    std::int64_t claimed = 0;
    std::int64_t pace = 1;
    bool trained = false;
    bool epoch_chosen = false;
  };

  using PassPointer = std::shared_ptr<Pass>;

  void start_at(const Place& place);
  bool within_an_epoch() const;
  PassPointer add_pass(Pass::Kind kind, std::int64_t epoch);
  void note_batch(Pass& pass);
  void count(Pass& pass);
  PassPointer feeding(int running_samplers) const;
  void train_on(const PassPointer& pass, int running_samplers);
  void open_ledger(const Pass& first);
  std::optional<Dict> describe(const PassPointer& pass, bool training);
  Place place(std::int64_t claimed) const;
  Dict settings() const;

  const Batching batching_;
  const bool in_group_;
  Dealer dealer_;
  mutable std::mutex mutex_;

  Place start_;
  std::int64_t next_epoch_ = 0;
  std::int64_t generation_ = 0;  ///< Passes from before a seek() or set_epoch() do not count.
  std::int64_t clock_ = 0;
  bool epoch_chosen_ = false;
  bool rest_pending_ = false;  ///< Of the epoch within which it starts.
  bool rest_was_read_ = false;
  bool resumed_training_ = false;
  bool numbered_by_batches_ = true;  ///< The checkpoints, as far as is known.
  std::int64_t saved_pace_ = 1;

  std::vector<PassPointer> passes_;  ///< Those that are open, fresh or unchecked, oldest first.
  PassPointer latest_;
  PassPointer trained_on_;
  std::optional<Ledger> ledger_;
  bool stepped_ = false;
  bool passed_over_ = false;
  bool looked_at_last_step_ = false;
  bool fed_by_looks_ = false;  ///< As in a loop around next(iter(loader)).
  bool read_by_another_thread_ = false;
  Mark mark_;
  bool lost_place_ = false;  ///< It had fed steps before start_over().
};

/// A pass as its iterator holds it. The epoch is chosen when the first batch is asked for.
class Reading {
 public:
  Reading(std::shared_ptr<SamplerProgress> progress, Pass::Kind kind)
      : progress_(std::move(progress)), kind_(kind), made_at_(progress_->now()) {}
  Reading(const Reading&) = delete;
  Reading& operator=(const Reading&) = delete;
  ~Reading() {
    if (pass_) progress_->close(*pass_);
  }

  const Pass& begin(bool restored = false);
  /// This rank's share of one of the pass's batches, counted from its first. It counts as not read.
  std::vector<std::int64_t> share(std::int64_t index) const;
  /// Takes the next share, or ends the pass.
  std::optional<std::vector<std::int64_t>> next();
  void take() { progress_->take(*pass_); }
  void end() { progress_->end(*pass_); }

 private:
  std::shared_ptr<SamplerProgress> progress_;
  Pass::Kind kind_;
  std::int64_t made_at_;
  std::shared_ptr<Pass> pass_;
  std::shared_ptr<EpochOrder> order_;
};

}  // namespace allstep::detail
