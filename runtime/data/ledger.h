#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/data/pass.h"

namespace allstep::detail {

/// Where a job goes on after a resume.
struct Place {
  std::int64_t position = 0;     ///< epoch * steps + batch, in the epochs that seed the order.
  std::int64_t first_epoch = 0;  ///< Of the user's loop, which counts only training.
  std::int64_t next_epoch = 0;   ///< That of the first whole pass.
  std::int64_t batches = 0;      ///< How many the job has trained on.
};

/// The passes that a job has trained on, and how far it has come in them.
///
/// Batches that were handed out may still wait in a prefetcher, and a step may use several batches
/// or a batch several steps. So the ledger measures how far the reading is ahead of the steps.
/// Where that cannot be seen, it weighs the count of steps, that of micro-batches and the user's
/// number.
class Ledger {
 public:
  Ledger(const Batching& batching, std::int64_t epochs_done, std::int64_t batches_done)
      : batching_(batching), epochs_done_(epochs_done), batches_done_(batches_done) {}

  /// Training has gone on to this pass.
  void add(const std::shared_ptr<Pass>& pass);
  /// Training goes on through listings, which are taken to be used in order.
  void add_listed(const std::vector<std::shared_ptr<Pass>>& passes);
  void record(const StepRecord& step);

  /// `claimed` is the number given to Checkpoints::save(), unless that is known not to count
  /// batches. Throws if the place cannot be told.
  Place place(std::optional<std::int64_t> claimed) const;
  /// How many batches the latest step drew.
  std::int64_t pace() const { return pace_; }

 private:
  struct Entry {
    std::shared_ptr<Pass> pass;
    std::int64_t length = 0;  ///< A listing's may span epochs.
    std::int64_t before = 0;  ///< The batches of the earlier entries.
    std::int64_t epochs_before = 0;
    std::int64_t reached = 0;  ///< What the pass had given when the last step ended.
    int steps_with_batches = 0;
    std::int64_t first_micro_batches = 0;

    std::int64_t drawn() const { return before + (pass->ended ? length : reached); }
  };

  struct Tally {
    std::int64_t steps = 0;
    std::int64_t micro_batches = 0;
    double weight = 0;
    /// The two counts when the latest epoch began.
    std::int64_t steps_before = 0;
    std::int64_t micro_batches_before = 0;
  };

  void begin_epoch(std::int64_t before);
  void measure_lead(Entry& entry, const StepRecord& step);
  std::int64_t infer(std::optional<std::int64_t> claimed) const;
  std::int64_t count_by_steps(const Tally& tally, std::int64_t said) const;
  bool possible(std::int64_t batches) const;
  std::int64_t samples_in(std::int64_t batches) const;
  Place place_after(std::int64_t batches) const;

  Batching batching_;
  std::int64_t epochs_done_;  ///< These two are from before the first entry.
  std::int64_t batches_done_;
  std::vector<Entry> entries_;
  std::map<int, Tally> tallies_;  ///< By replica.
  std::int64_t epoch_began_ = 0;
  std::optional<std::int64_t> lead_;
  std::int64_t pace_ = 1;
  std::int64_t cut_at_ = 0;  ///< The batch at which the loop broke off the epoch before.
};

}  // namespace allstep::detail
