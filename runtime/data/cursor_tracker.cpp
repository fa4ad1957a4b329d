#include "runtime/data/cursor_tracker.h"

#include <algorithm>
#include <utility>

#include "common/text.h"

namespace allstep::detail {
namespace {

using Verdict = ReadAheadCheck::Verdict;

constexpr const char* kReadAheadRemedy =
    "Let the loader run your prefetcher, with allstep.DataLoader(..., read_ahead=prefetcher), or "
    "loop over sampler.epoch() itself and give the prefetcher a copy. If nothing reads ahead, as "
    "when the loop only passes over its first batches, say so with read_ahead=False (in C++, "
    "check_read_ahead = false)";

/// The last of `items` that is `wanted`, or null.
template <typename Pointer, typename Predicate>
Pointer last_where(const std::vector<Pointer>& items, const Predicate& wanted) {
  const auto found =
      std::find_if(items.rbegin(), items.rend(), [&](const auto& item) { return wanted(*item); });
  return found == items.rend() ? nullptr : *found;
}

template <typename Kind>
Kind field_or(const Value& fields, const char* key, const Kind& otherwise) {
  const Value* found = fields.find(key);
  return found == nullptr || found->is_none() ? otherwise : found->as<Kind>();
}

}  // namespace

// Where iterators start.

void CursorTracker::restart(const Cursor& cursor) {
  start_ = cursor;
  start_random_state_.clear();
  resumes_next_ = cursor.batch > 0;
  next_epoch_ = cursor.epoch + (resumes_next_ ? 1 : 0);
  ++generation_;
  passes_.clear();
  training_ = last_closed_ = nullptr;
  rest_is_done_ = lost_place_ = first_epoch_was_read_ = peeked_for_last_step_ = false;
}

void CursorTracker::seek(const Cursor& cursor) {
  const std::lock_guard lock(mutex_);
  restart(cursor);
}

void CursorTracker::start_over() {
  const std::lock_guard lock(mutex_);
  const bool had_place = training_ != nullptr;
  restart({});
  lost_place_ = had_place;
  read_by_other_thread_ = false;
}

void CursorTracker::set_epoch(std::int64_t epoch) {
  if (epoch < 0) throw Error(concat("there is no epoch ", epoch));
  const std::lock_guard lock(mutex_);
  if (start_.batch == 0 && epoch != next_epoch_) start_random_state_.clear();
  ++generation_;
  next_epoch_ = epoch;
  resumes_next_ = false;
  rest_is_done_ = epoch > start_.epoch;
  if (training_) {  // The resume is behind the job, which may now read any epoch whole.
    start_ = {.epochs_trained = start_.epochs_trained};
    start_random_state_.clear();
  }
  for (const PassPointer& pass : {training_, last_closed_}) {
    if (pass && !pass->alive) pass->loop_ended = true;
  }
}

std::int64_t CursorTracker::first_epoch() {
  const std::lock_guard lock(mutex_);
  first_epoch_was_read_ = true;
  return start_.epochs_trained;
}

Cursor CursorTracker::start_of(std::int64_t epoch) const {
  const std::lock_guard lock(mutex_);
  return start_in(epoch);
}

Cursor CursorTracker::start_in(std::int64_t epoch) const {
  if (epoch == start_.epoch) return start_;
  return {.epoch = epoch,
          .epochs_trained = start_.epochs_trained + epoch - start_.epoch,
          .at_end = epoch < start_.epoch};
}

bool CursorTracker::repeats_an_order() const {
  const std::lock_guard lock(mutex_);
  return has_saved_order_for(resumes_next_ ? start_.epoch : next_epoch_);
}

// The saved random state is that of the epoch in which the job was saved, or else of the next one.
bool CursorTracker::has_saved_order_for(std::int64_t epoch) const {
  if (training_ || start_random_state_.empty()) return false;
  return start_.batch > 0 ? epoch == start_.epoch : !last_closed_;
}

bool CursorTracker::holds_resumed_rest(const Pass& pass) const {
  return !training_ && start_.batch > 0 && pass.cursor.epoch == start_.epoch;
}

void CursorTracker::use_up_epoch(const Pass& pass) {
  if (pass.generation != generation_) return;
  next_epoch_ = std::max(next_epoch_, pass.cursor.epoch + 1);
  resumes_next_ = false;
}

// Following the steps.

bool CursorTracker::is_running() const {
  const std::lock_guard lock(mutex_);
  return (training_ && training_->alive && !training_->loop_ended) ||
         last_where(passes_, [&](const Pass& pass) {
           return pass.fresh && (pass.is_open() || feeds_steps_);
         });
}

bool CursorTracker::has_new_batches() const {
  const std::lock_guard lock(mutex_);
  return last_where(passes_, [](const Pass& pass) { return pass.fresh; }) != nullptr;
}

// The pass whose new batches a step has trained on, or null.
CursorTracker::PassPointer CursorTracker::feeder(const Step& step) const {
  const bool goes_on = training_ && training_->fresh;
  if (goes_on && training_->is_open()) return training_;
  if (auto open = last_where(passes_, [](const Pass& one) { return one.fresh && one.is_open(); })) {
    return open;
  }
  if (goes_on && training_->exhausted) return training_;
  if (training_ && training_->alive && !training_->loop_ended) return nullptr;
  // Beside a running loop, a closed pass was an evaluation or a peek. But a peek before every step
  // is how a loop draws from a second loader.
  const bool only_source = step.running_samplers == (feeds_steps_ ? 1 : 0);
  const bool feeds_by_peeks = peeked_for_last_step_ || breaks_at_ == 1;
  return last_where(passes_, [&](const Pass& one) {
    return one.fresh && one.with_grad && (only_source || (feeds_by_peeks && !one.exhausted));
  });
}

void CursorTracker::train_on(const PassPointer& pass) {
  std::int64_t& trained = pass->cursor.epochs_trained;
  if (training_) {
    const Cursor& left_at = training_->at_step;
    const bool broke_off = !training_->exhausted && !left_at.at_end;
    const bool moves_on = pass->cursor.epoch != left_at.epoch;
    breaks_at_ = broke_off && moves_on ? left_at.batch : -1;
    // A pass of one batch that broke off was a warm-up, and no epoch of the user's loop.
    trained = left_at.epochs_trained + (!broke_off || (moves_on && left_at.batch > 1) ? 1 : 0);
  } else {
    trained = start_.epochs_trained + (start_.batch > 0 && !holds_resumed_rest(*pass) ? 1 : 0);
  }
  training_ = pass;
  feeds_steps_ = true;
  reads_first_epoch_ = reads_first_epoch_ || first_epoch_was_read_;
}

void CursorTracker::end_step(const Step& step) {
  const std::lock_guard lock(mutex_);
  const PassPointer pass = feeder(step);
  const bool is_first = pass && pass != training_;
  // One batch beside another sampler's loop may be a peek whose iterator was kept.
  const bool may_be_peek =
      pass && !feeds_steps_ && pass->batches() == 1 && pass->alive && step.running_samplers > 1;
  if (is_first) train_on(pass);
  if (training_) {
    read_ahead_.observe({.batches = pass ? pass->cursor.batch - pass->at_step.batch : 0,
                         .micro_batches = step.micro_batches,
                         .is_first = is_first,
                         .exhausted = training_->exhausted,
                         .on_other_thread = training_->thread != std::this_thread::get_id()});
  }
  if (pass) {
    pass->at_step = pass->cursor;
    pass->loop_ended = false;
    if (!may_be_peek) use_up_epoch(*pass);
  }
  if (step.has_new_batches) {
    peeked_for_last_step_ = last_where(passes_, [](const Pass& one) {
                              return one.fresh && !one.alive && !one.exhausted;
                            }) != nullptr;
  }
  for (const PassPointer& other : passes_) other->fresh = false;

  if (pass && tracked_ && options_.follows_steps && options_.checks_read_ahead &&
      read_ahead_.verdict() == Verdict::Ahead) {
    throw Error(concat(
        "the loop seems to take batches ahead of its steps, through a prefetcher, a thread or a "
        "list, so a checkpoint could not tell which batches are done. ",
        kReadAheadRemedy));
  }
}

void CursorTracker::interrupt() {
  const std::lock_guard lock(mutex_);
  if (training_) training_->alive = !training_->loop_ended;
}

// Saving and loading.

std::optional<std::uint64_t> CursorTracker::default_seed() const {
  const std::lock_guard lock(mutex_);
  return options_.default_seed;
}

void CursorTracker::set_default_seed(std::uint64_t seed) {
  const std::lock_guard lock(mutex_);
  if (options_.default_seed) options_.default_seed = seed;
}

void CursorTracker::track() {
  const std::lock_guard lock(mutex_);
  tracked_ = in_checkpoints_ = true;
}

// An open pass counts if it is the latest, or has gone beyond what a peek takes.
CursorTracker::PassPointer CursorTracker::latest_reader() const {
  const PassPointer open = last_where(passes_, [&](const Pass& pass) {
    return pass.is_open() && pass.batches() > (&pass == passes_.back().get() ? 0 : 1);
  });
  return open ? open : last_closed_;
}

bool CursorTracker::epoch_is_over(const Pass& pass, const Cursor& cursor) const {
  if (pass.loop_ended) return true;
  // An iterator that is dropped in mid-epoch belongs to a job that stops, unless the loop has left
  // the epoch before at the same batch.
  return !pass.alive && (pass.exhausted || cursor.at_end || cursor.batch == breaks_at_);
}

Dict CursorTracker::state() {
  const std::lock_guard lock(mutex_);
  tracked_ = true;
  const bool by_steps =
      options_.follows_steps && (feeds_steps_ || (in_checkpoints_ && activity_->has_replica));
  const PassPointer pass = by_steps ? training_ : latest_reader();
  Cursor cursor = !pass ? start_ : by_steps ? pass->at_step : pass->cursor;
  std::string random_state = pass ? pass->random_state : start_random_state_;
  const bool is_over = pass ? epoch_is_over(*pass, cursor) || (!by_steps && pass->exhausted)
                            : cursor.batch > 0 && rest_is_done_;
  if (is_over) {
    // set_epoch() may have gone back, and the epochs before a cursor are empty after a resume.
    const bool listed = !pass || pass->listed;
    cursor = {.epoch = listed ? cursor.epoch + 1 : std::min(cursor.epoch + 1, next_epoch_),
              .epochs_trained = cursor.epochs_trained + 1};
    random_state.clear();
  }
  if (cursor.batch == 0) {
    const PassPointer begun = last_where(
        passes_, [&](const Pass& one) { return one.is_open() && one.cursor.epoch == next_epoch_; });
    if (begun) random_state = begun->random_state;
  }
  const Verdict verdict = options_.checks_read_ahead ? read_ahead_.verdict() : Verdict::Open;
  return {{"epoch", cursor.epoch},
          {"batch", cursor.batch},
          {"epochs_trained", cursor.epochs_trained},
          {"at_end", cursor.at_end},
          {"checksum", cursor.checksum ? Value(*cursor.checksum) : Value()},
          {"next_epoch", std::max(next_epoch_, cursor.epoch + (cursor.batch > 0 ? 1 : 0))},
          {"random_state", std::move(random_state)},
          {"feeds_steps", by_steps && feeds_steps_},
          {"reads_first_epoch", reads_first_epoch_},
          {"breaks_at", breaks_at_},
          {"read_ahead", static_cast<int>(by_steps ? verdict : Verdict::Open)}};
}

void CursorTracker::load_state(const Value& state) {
  const auto verdict = static_cast<Verdict>(field_or<std::int64_t>(state, "read_ahead", 0));
  if (verdict == Verdict::Ahead && options_.checks_read_ahead) {
    throw Error(concat(
        "this place in the data was saved by a loop that seemed to take batches ahead of its "
        "steps, so a resume would leave those out. ",
        kReadAheadRemedy));
  }
  Cursor cursor{.epoch = state["epoch"].as<std::int64_t>(),
                .batch = state["batch"].as<std::int64_t>(),
                .at_end = field_or(state, "at_end", false)};
  cursor.epochs_trained = field_or(state, "epochs_trained", cursor.epoch);
  if (const Value* checksum = state.find("checksum"); checksum && !checksum->is_none()) {
    cursor.checksum = checksum->as<std::int64_t>();
  }
  const std::lock_guard lock(mutex_);
  restart(cursor);
  tracked_ = true;
  next_epoch_ = field_or(state, "next_epoch", next_epoch_);
  start_random_state_ = field_or<std::string>(state, "random_state", "");
  feeds_steps_ = feeds_steps_ || field_or(state, "feeds_steps", false);
  reads_first_epoch_ = field_or(state, "reads_first_epoch", false);
  breaks_at_ = field_or<std::int64_t>(state, "breaks_at", -1);
  read_ahead_ = ReadAheadCheck(verdict == Verdict::InStep ? verdict : Verdict::Open);
}

// Comparing the ranks.

std::optional<Dict> CursorTracker::describe_step(const Step& step) {
  const std::lock_guard lock(mutex_);
  const PassPointer pass = feeder(step);
  return describe(pass && pass->uncompared ? pass : nullptr, /*with_position=*/true);
}

std::optional<Dict> CursorTracker::describe_evaluation() {
  const std::lock_guard lock(mutex_);
  if (training_ && training_->is_open() && training_->uncompared) {
    return describe(training_, /*with_position=*/true);
  }
  const PassPointer pass = last_where(passes_, [](const Pass& one) {
    return one.uncompared && (one.alive || one.exhausted || one.batches() > 1);
  });
  return describe(pass, pass && pass->cursor.checksum);
}

std::optional<Dict> CursorTracker::describe(const PassPointer& pass, bool with_position) {
  for (const PassPointer& other : passes_) other->uncompared = false;
  // When another thread reads is a matter of timing, so only what never changes can be compared.
  if (pass) read_by_other_thread_ = pass->thread != std::this_thread::get_id();
  if (!pass && !read_by_other_thread_) return std::nullopt;
  Dict values{{"the position to seek", Tuple{start_.epoch, start_.batch}}};
  if (read_by_other_thread_) return values;
  values.emplace_back("the epoch", pass->cursor.epoch);
  if (with_position && pass->alive) {
    values.emplace_back("the position in the epoch", pass->cursor.batch);
    if (pass->cursor.checksum) values.emplace_back("the batch's checksum", *pass->cursor.checksum);
  }
  return values;
}

}  // namespace allstep::detail
