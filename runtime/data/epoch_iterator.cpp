#include "runtime/data/epoch_iterator.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "collectives/diagnosis.h"

namespace allstep::detail {
namespace {

/// Closed passes are kept until a step or a comparison has seen them, which may never come.
constexpr std::size_t kMostPasses = 16;

}  // namespace

EpochIterator::EpochIterator(std::shared_ptr<CursorTracker> tracker)
    : tracker_(std::move(tracker)) {
  const std::lock_guard lock(tracker_->mutex_);
  passes_begun_before_ = tracker_->passes_begun_;
  tracker_->activity_->epoch_just_ended = false;
}

Cursor EpochIterator::begin() {
  CursorTracker& tracker = *tracker_;
  const std::lock_guard lock(tracker.mutex_);
  if (std::exchange(tracker.lost_place_, false)) {
    warn(
        "the ranks have changed, and the sampler that training reads begins anew: track it in the "
        "Checkpoints");
  }
  // Iterators that were made together, as in zip(loader, loader), read different epochs.
  if (tracker.passes_begun_ > passes_begun_before_ && !tracker.passes_.empty() &&
      tracker.passes_.back()->is_open()) {
    tracker.use_up_epoch(*tracker.passes_.back());
  }
  // The rest of a resumed epoch is for the training loop. An evaluation must not take it, and a
  // peek on the way to that loop must not find it empty.
  const bool before_the_loop = tracker.reads_first_epoch_ && !tracker.first_epoch_was_read_;
  pass_->aside = tracker.resumes_next_ && tracker.feeds_steps_ &&
                 (!at::GradMode::is_enabled() || (tracker.start_.at_end && before_the_loop));
  const bool resumes = tracker.resumes_next_ && !pass_->aside;
  const std::int64_t epoch = resumes ? tracker.start_.epoch : tracker.next_epoch_;
  enter(tracker.start_in(epoch));
  if (tracker.has_saved_order_for(epoch)) pass_->random_state = tracker.start_random_state_;
  return pass_->cursor;
}

void EpochIterator::begin_at(const Cursor& cursor) {
  const std::lock_guard lock(tracker_->mutex_);
  pass_->listed = true;
  enter(cursor);
}

void EpochIterator::enter(const Cursor& cursor) {
  pass_->cursor = pass_->at_step = cursor;
  pass_->first = cursor.batch;
  pass_->generation = tracker_->generation_;
  pass_->with_grad = at::GradMode::is_enabled();
  ++tracker_->passes_begun_;
  auto& passes = tracker_->passes_;
  if (passes.size() >= kMostPasses) {
    std::erase_if(passes, [&](const auto& pass) {
      return !pass->alive && pass != tracker_->training_ && pass != tracker_->last_closed_;
    });
  }
  passes.push_back(pass_);
}

std::string EpochIterator::random_state() const {
  const std::lock_guard lock(tracker_->mutex_);
  return pass_->random_state;
}

void EpochIterator::set_random_state(std::string state) {
  const std::lock_guard lock(tracker_->mutex_);
  pass_->random_state = std::move(state);
}

void EpochIterator::announce(bool is_open) {
  if (!tracker_->options_.follows_steps) return;
  LoopActivity& activity = *tracker_->activity_;
  const int change = int{is_open} - int{std::exchange(announced_, is_open)};
  activity.open_passes += change;
  activity.open_fixed_passes += tracker_->options_.has_fixed_micro_batches ? change : 0;
  std::unique_lock lock(tracker_->mutex_);
  const PassEvent event{is_open, pass_->fresh};
  lock.unlock();
  if (activity.on_pass) activity.on_pass(event);
}

void EpochIterator::begin_load() {
  if (const Profiler* profiler = tracker_->activity_->profiler)
    load_start_ = profiler->begin_load();
}

void EpochIterator::end_load() {
  Profiler* profiler = tracker_->activity_->profiler;
  if (load_start_ && profiler != nullptr) profiler->end_load(*load_start_);
  load_start_.reset();
}

void EpochIterator::advance_to(std::int64_t batch, bool at_end,
                               std::optional<std::int64_t> checksum) {
  move_cursor(batch, at_end, checksum);
  if (!announced_) announce(/*is_open=*/true);
}

void EpochIterator::end() {
  end_pass();
  announce(/*is_open=*/false);
}

void EpochIterator::close() {
  close_pass();
  if (announced_) announce(/*is_open=*/false);
}

void EpochIterator::move_cursor(std::int64_t batch, bool at_end,
                                std::optional<std::int64_t> checksum) {
  const std::lock_guard lock(tracker_->mutex_);
  pass_->cursor.batch = batch;
  pass_->cursor.at_end = at_end;
  pass_->cursor.checksum = checksum;
  pass_->fresh = pass_->uncompared = true;
  pass_->thread = std::this_thread::get_id();
  tracker_->activity_->epoch_just_ended = false;
  auto& passes = tracker_->passes_;
  if (const auto own = std::ranges::find(passes, pass_); own != passes.end()) {
    std::rotate(own, own + 1, passes.end());
  }
}

void EpochIterator::take_all(std::int64_t batch) {
  move_cursor(batch, /*at_end=*/true, {});
  const std::lock_guard lock(tracker_->mutex_);
  pass_->exhausted = true;
}

void EpochIterator::end_pass() {
  CursorTracker& tracker = *tracker_;
  const std::lock_guard lock(tracker.mutex_);
  if (std::ranges::count(tracker.passes_, pass_) == 0) return;  // It is from before a seek().
  // A loop that gathers several batches for a step meets the end before that step, and once more
  // when it has really ended.
  pass_->loop_ended = std::exchange(pass_->exhausted, true) || !pass_->fresh;
  if (pass_->aside && pass_ != tracker.training_) return;
  if (!pass_->listed) tracker.use_up_epoch(*pass_);
  if (pass_ == tracker.training_) tracker.activity_->epoch_just_ended = true;
  if (tracker.holds_resumed_rest(*pass_)) finish_resumed_rest();
  if (pass_->cursor.epoch >= tracker.start_.epoch) tracker.last_closed_ = pass_;
}

void EpochIterator::close_pass() {
  CursorTracker& tracker = *tracker_;
  const std::lock_guard lock(tracker.mutex_);
  if (!std::exchange(pass_->alive, false) || pass_->exhausted) return;
  const bool has_begun = pass_->generation >= 0;
  if (has_begun && std::ranges::count(tracker.passes_, pass_) == 0) return;
  // In zip(first, second) the loop ends with one of the iterators, and only drops the other.
  if (tracker.activity_->epoch_just_ended) {
    pass_->loop_ended = true;
    if (pass_ == tracker.training_) tracker.use_up_epoch(*pass_);
    if (has_begun ? tracker.holds_resumed_rest(*pass_) : tracker.resumes_next_) {
      finish_resumed_rest();
    }
  }
  if (pass_->batches() <= 1 || pass_->aside) return;
  if (pass_->cursor.at_end && !pass_->listed) tracker.use_up_epoch(*pass_);
  tracker.last_closed_ = pass_;
}

void EpochIterator::finish_resumed_rest() {
  tracker_->rest_is_done_ = true;
  tracker_->resumes_next_ = false;
  tracker_->activity_->epoch_just_ended = true;
}

bool EpochIterator::has_used_up_epoch() const {
  const std::lock_guard lock(tracker_->mutex_);
  const bool is_next = tracker_->resumes_next_ || tracker_->next_epoch_ == pass_->cursor.epoch;
  return !is_next || pass_->generation != tracker_->generation_;
}

}  // namespace allstep::detail
