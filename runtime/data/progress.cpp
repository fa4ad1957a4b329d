#include "runtime/data/progress.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

// Bounds the memory of a sampler whose group never takes a step.
constexpr std::size_t kMostPasses = 4096;

template <typename Predicate>
std::shared_ptr<Pass> latest_of(const std::vector<std::shared_ptr<Pass>>& passes,
                                const Predicate& wanted) {
  const auto found =
      std::find_if(passes.rbegin(), passes.rend(), [&](const auto& pass) { return wanted(*pass); });
  return found == passes.rend() ? nullptr : *found;
}

Place place_of_batch(std::int64_t batches, std::int64_t steps) {
  if (steps == 0) return {.position = batches, .batches = batches};
  return {batches, batches / steps, (batches + steps - 1) / steps, batches};
}

}  // namespace

void SamplerProgress::start_at(const Place& place) {
  start_ = place;
  ++generation_;
  rest_pending_ = within_an_epoch() && !epoch_chosen_;
  if (!epoch_chosen_) next_epoch_ = place.next_epoch;
  rest_was_read_ = resumed_training_ = stepped_ = passed_over_ = false;
  numbered_by_batches_ = true;
  lost_place_ = false;
  passes_.clear();
  latest_ = trained_on_ = nullptr;
  ledger_.reset();
  dealer_.start_over();
}

bool SamplerProgress::within_an_epoch() const {
  return batching_.steps > 0 && start_.position % batching_.steps != 0;
}

void SamplerProgress::seek(std::int64_t batches) {
  const std::lock_guard lock(mutex_);
  start_at(place_of_batch(batches, batching_.steps));
}

void SamplerProgress::set_epoch(std::int64_t epoch) {
  const std::lock_guard lock(mutex_);
  ++generation_;
  next_epoch_ = epoch;
  epoch_chosen_ = true;
  rest_pending_ = false;
}

std::int64_t SamplerProgress::first_epoch() const {
  const std::lock_guard lock(mutex_);
  return start_.first_epoch;
}

std::int64_t SamplerProgress::next_position() const {
  const std::lock_guard lock(mutex_);
  return rest_pending_ ? start_.position : std::max(start_.position, next_epoch_ * batching_.steps);
}

SamplerProgress::PassPointer SamplerProgress::add_pass(Pass::Kind kind, std::int64_t epoch) {
  const std::int64_t steps = batching_.steps;
  const auto first = std::clamp<std::int64_t>(start_.position - epoch * steps, 0, steps);
  auto pass = std::make_shared<Pass>(Pass{.kind = kind,
                                          .epoch = epoch,
                                          .first = first,
                                          .length = steps - first,
                                          .without_grad = !at::GradMode::is_enabled(),
                                          .generation = generation_});
  // It gives the empty rest of an epoch in which a rewind() has left the loop.
  if (steps > 0 && first == steps && epoch == start_.next_epoch &&
      start_.position == (epoch + 1) * steps) {
    ++start_.first_epoch;
    ++start_.next_epoch;
  }
  if (passes_.size() == kMostPasses) passes_.erase(passes_.begin());
  if (in_group_) passes_.push_back(pass);
  return pass;
}

std::int64_t SamplerProgress::list(std::int64_t epoch) {
  const std::lock_guard lock(mutex_);
  const PassPointer pass = add_pass(Pass::Kind::Listed, epoch);
  pass->open = false;
  pass->ended = true;
  pass->taken = pass->length;
  if (pass->length > 0) note_batch(*pass);
  return pass->first;
}

std::int64_t SamplerProgress::now() {
  const std::lock_guard lock(mutex_);
  return ++clock_;
}

SamplerProgress::PassPointer SamplerProgress::begin(Pass::Kind kind, std::int64_t made_at,
                                                    bool restored) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(lost_place_, false)) {
    warn(
        "the ranks have changed, and the sampler that training reads begins anew: track it in the "
        "Checkpoints");
  }
  // Passes that run side by side, as in zip(loader, loader), are of different epochs.
  if (latest_ && latest_->running() && latest_->first_taken_at > made_at) count(*latest_);
  // Evaluating on the training data must not use up the rest of a resumed epoch.
  const bool aside = rest_pending_ && resumed_training_ && !at::GradMode::is_enabled();
  latest_ =
      add_pass(kind, rest_pending_ && !aside ? start_.position / batching_.steps : next_epoch_);
  latest_->counted = aside;
  if (restored) latest_->first_taken_at = 0;
  if (!in_group_ || fed_by_looks_) count(*latest_);
  return latest_;
}

void SamplerProgress::note_batch(Pass& pass) {
  pass.fresh = pass.unchecked = true;
  pass.thread = std::this_thread::get_id();
  pass.first_taken_at = std::min(pass.first_taken_at, ++clock_);
}

void SamplerProgress::take(Pass& pass) {
  const std::lock_guard lock(mutex_);
  ++pass.taken;
  note_batch(pass);
}

void SamplerProgress::end(Pass& pass) {
  const std::lock_guard lock(mutex_);
  pass.ended = true;
  rest_was_read_ = rest_was_read_ || pass.first > 0;
  count(pass);
}

void SamplerProgress::close(Pass& pass) {
  const std::lock_guard lock(mutex_);
  pass.open = false;
}

void SamplerProgress::count(Pass& pass) {
  if (std::exchange(pass.counted, true) || pass.generation != generation_) return;
  next_epoch_ = std::max(next_epoch_, pass.epoch + 1);
  rest_pending_ = epoch_chosen_ = false;
}

bool SamplerProgress::running() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(passes_,
                             [](const auto& pass) { return pass->fresh && pass->running(); });
}

// Of the passes that gave batches since the last step, the one most likely to be the training's.
SamplerProgress::PassPointer SamplerProgress::feeding(int running_samplers) const {
  const auto latest_fresh = [&](const auto& wanted) {
    return latest_of(passes_, [&](const Pass& pass) { return pass.fresh && wanted(pass); });
  };
  const bool in_progress = trained_on_ && trained_on_->running();
  if (in_progress && trained_on_->fresh) return trained_on_;
  if (auto pass = latest_fresh([](const Pass& one) { return one.running(); })) return pass;
  const auto read_whole = [&](const Pass& one) {
    return one.ended && !one.without_grad && !(in_progress && one.kind == Pass::Kind::Listed);
  };
  if (auto pass = latest_fresh(read_whole); pass && running_samplers == 0) return pass;
  if (trained_on_ && trained_on_->fresh) return trained_on_;
  const bool look_feeds = looked_at_last_step_ || (running_samplers == 0 && !in_progress);
  return look_feeds ? latest_fresh([](const Pass& one) { return one.abandoned(); }) : nullptr;
}

std::optional<Dict> SamplerProgress::in_use_for_step(int running_samplers) {
  const std::lock_guard lock(mutex_);
  PassPointer pass = feeding(running_samplers);
  // A step may be opened before its batches are drawn.
  if (!pass) pass = trained_on_;
  return describe(pass && pass->unchecked ? pass : nullptr, /*training=*/true);
}

std::optional<Dict> SamplerProgress::in_use_for_evaluation() {
  const std::lock_guard lock(mutex_);
  const bool training = trained_on_ && trained_on_->running() && trained_on_->unchecked;
  const auto used = [](const Pass& pass) {
    return pass.unchecked && (!pass.abandoned() || pass.taken > 1);
  };
  return describe(training ? trained_on_ : latest_of(passes_, used), training);
}

std::optional<Dict> SamplerProgress::describe(const PassPointer& pass, bool training) {
  for (const PassPointer& other : passes_) other->unchecked = false;
  std::erase_if(passes_, [](const auto& other) { return !other->open && !other->fresh; });
  // When another thread reads is a matter of timing, so only what never changes can be compared.
  read_by_another_thread_ = pass ? !pass->on_this_thread() : read_by_another_thread_;
  if (!pass && !read_by_another_thread_ && !dealer_.balances()) return std::nullopt;
  Dict values = settings();
  const bool shuffled = batching_.options.shuffle;
  if (!shuffled) std::erase_if(values, [](const auto& field) { return field.first == "seed"; });
  values.emplace_back("the position to seek", start_.position);
  std::ranges::move(dealer_.settings(), std::back_inserter(values));
  if (!pass || read_by_another_thread_) return values;
  if (shuffled) values.emplace_back("the epoch", pass->epoch);
  if (training && pass->kind == Pass::Kind::Delivered) {
    values.emplace_back("the position in the epoch", pass->first + pass->taken);
  }
  return values;
}

bool SamplerProgress::end_step(const StepRecord& step, int running_samplers) {
  const std::lock_guard lock(mutex_);
  stepped_ = true;
  const PassPointer pass = feeding(running_samplers);
  if (pass) train_on(pass, running_samplers);
  if (ledger_) ledger_->record(step);
  looked_at_last_step_ = std::ranges::any_of(
      passes_, [](const auto& other) { return other->fresh && other->abandoned(); });
  for (const PassPointer& other : passes_) other->fresh = false;
  return pass != nullptr;
}

void SamplerProgress::passed_over() {
  const std::lock_guard lock(mutex_);
  passed_over_ = true;
}

void SamplerProgress::train_on(const PassPointer& pass, int running_samplers) {
  if (pass->kind == Pass::Kind::Listed) {
    std::vector<PassPointer> listed;
    std::ranges::copy_if(passes_, std::back_inserter(listed), [](const auto& other) {
      return other->fresh && other->kind == Pass::Kind::Listed && !other->without_grad;
    });
    if (listed.empty()) return;
    std::ranges::sort(listed, {}, &Pass::epoch);
    if (!ledger_) open_ledger(*listed.front());
    return ledger_->add_listed(listed);
  }
  if (!ledger_) open_ledger(*pass);
  // A first batch may be a warm-up, or a look whose iterator was kept while another sampler trains.
  const bool doubtful = !trained_on_ && pass->taken == 1 && (rest_pending_ || running_samplers > 1);
  if (!doubtful) count(*pass);
  if (pass == trained_on_) return;
  ledger_->add(pass);
  fed_by_looks_ = pass->abandoned() && looked_at_last_step_;
  trained_on_ = pass;
}

void SamplerProgress::open_ledger(const Pass& first) {
  std::int64_t epochs_done = start_.first_epoch;
  if (within_an_epoch() && first.first == 0) {
    const std::int64_t rest = batching_.steps - start_.position % batching_.steps;
    if (rest_was_read_ && rest >= saved_pace_) {
      warn(concat("the sampler resumed with ", rest, " batches left in epoch ", epochs_done,
                  ", but a pass read them without a step, and training goes on with a whole epoch. "
                  "Call set_epoch() before each pass that trains"));
    } else {
      ++epochs_done;
    }
  }
  ledger_.emplace(batching_, epochs_done, start_.batches);
}

Place SamplerProgress::place(std::int64_t claimed) const {
  const std::int64_t steps = batching_.steps;
  if (ledger_) {
    Place place = ledger_->place(numbered_by_batches_ ? std::optional(claimed) : std::nullopt);
    if (fed_by_looks_) place.position = next_epoch_ * steps;
    if (trained_on_ && place.position >= trained_on_->epoch * steps + trained_on_->first + 1) {
      place.next_epoch = std::max(place.next_epoch, next_epoch_);
    }
    return place;
  }
  const bool only_evaluated = stepped_ && latest_ && latest_->ended;
  const bool as_restored = claimed == mark_.claimed && !stepped_ && !latest_;
  if (claimed == 0 || as_restored || passed_over_ || only_evaluated ||
      (resumed_training_ && !stepped_)) {
    return {start_.position, start_.first_epoch, std::max(next_epoch_, start_.next_epoch),
            start_.batches};
  }
  // No step has told of the batches, so the number is all there is, unless the loop was seen.
  if (latest_ && latest_->kind == Pass::Kind::Delivered && latest_->on_this_thread()) {
    const std::int64_t begin = latest_->epoch * steps + latest_->first;
    const std::int64_t end = begin + latest_->taken;
    const bool may_be_ahead = latest_->ended && claimed > begin && claimed <= end;
    const bool look = latest_->abandoned() && latest_->taken == 1;
    if (!may_be_ahead && !look) return place_of_batch(end, steps);
  }
  return place_of_batch(claimed, steps);
}

Dict SamplerProgress::settings() const {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  const SamplerOptions& options = batching_.options;
  return {{"size", batching_.size},
          {"batch_size", options.batch_size},
          {"shuffle", number(options.shuffle)},
          {"seed", options.seed},
          {"drop_last", number(options.drop_last)},
          {"min_batch", options.min_batch}};
}

void SamplerProgress::save(StateWriter& writer) const {
  const std::lock_guard lock(mutex_);
  writer.value("settings", settings());
  if (dealer_.balances()) writer.value("balance", dealer_.measured_shares());
  // Rank 0's is kept. Others may have had fewer micro-batches, and could not tell.
  if (writer.group().rank() != 0 && !writer.is_in_memory()) return;
  const Place here = place(writer.step());
  writer.value("place", Dict{{"position", here.position},
                             {"first_epoch", here.first_epoch},
                             {"next_epoch", here.next_epoch},
                             {"batches", here.batches},
                             {"pace", ledger_ ? ledger_->pace() : saved_pace_},
                             {"trained", ledger_ || resumed_training_}});
}

void SamplerProgress::load(const StateReader& reader) {
  const std::lock_guard lock(mutex_);
  const Value saved = reader.value("settings");
  for (const auto& [key, value] : settings()) {
    if (saved[key].as<std::int64_t>() != value.as<std::int64_t>()) {
      throw Error(concat("the sampler's ", key, " is ", value.as<std::int64_t>(), ", but was ",
                         saved[key].as<std::int64_t>(), " when the checkpoint was saved"));
    }
  }
  epoch_chosen_ = false;
  mark_.claimed = reader.step();
  if (reader.has_value("balance")) dealer_.restore_shares(reader.value("balance"));
  if (!reader.has_value("place")) return start_at(place_of_batch(reader.step(), batching_.steps));
  const Value place = reader.value("place");
  const auto number = [&](const char* key) { return place[key].as<std::int64_t>(); };
  start_at({number("position"), number("first_epoch"), number("next_epoch"), number("batches")});
  numbered_by_batches_ = reader.step() == start_.batches;
  saved_pace_ = number("pace");
  resumed_training_ = place["trained"].as<bool>();
}

void SamplerProgress::mark(std::int64_t claimed) {
  const std::lock_guard lock(mutex_);
  const std::int64_t steps = batching_.steps;
  Place here = place(claimed);
  // Where the loop over batches cannot be seen, the first mark after a step is taken to be in it,
  // unless there is only one for each epoch.
  const std::int64_t moved = ledger_ ? here.batches - mark_.place.batches : 0;
  const bool seen = trained_on_ && trained_on_->kind == Pass::Kind::Delivered;
  const bool in_loop =
      (seen && trained_on_->running()) ||
      (moved > 0 && (moved < steps || moved == 1) && (!trained_on_ || trained_on_->open));
  const auto is_later = [&](const Pass& pass) {
    return pass.fresh && pass.epoch * steps >= here.position;
  };
  if (in_loop && !fed_by_looks_ && here.position > 0 && here.position % steps == 0 &&
      !latest_of(passes_, is_later)) {
    here.first_epoch = std::max<std::int64_t>(here.first_epoch - 1, 0);
    here.next_epoch = here.position / steps - 1;
  }
  mark_ = {here, claimed, ledger_ ? ledger_->pace() : saved_pace_, ledger_ || resumed_training_,
           !ledger_ && epoch_chosen_};
}

void SamplerProgress::rewind() {
  const std::lock_guard lock(mutex_);
  epoch_chosen_ = mark_.epoch_chosen;
  next_epoch_ = mark_.place.next_epoch;
  start_at(mark_.place);
  numbered_by_batches_ = mark_.claimed == start_.batches;
  saved_pace_ = mark_.pace;
  resumed_training_ = mark_.trained;
}

void SamplerProgress::start_over() {
  const std::lock_guard lock(mutex_);
  const bool had_place = trained_on_ != nullptr;
  epoch_chosen_ = read_by_another_thread_ = looked_at_last_step_ = false;
  start_at({});
  lost_place_ = had_place;
}

const Pass& Reading::begin(bool restored) {
  pass_ = progress_->begin(kind_, made_at_, restored);
  order_ = progress_->dealer().order(pass_->epoch);
  return *pass_;
}

std::vector<std::int64_t> Reading::share(std::int64_t index) const {
  if (!pass_ || index < 0 || index >= pass_->length) {
    throw Error(concat("the sampler's pass has no batch ", index));
  }
  return progress_->dealer().share(*order_, pass_->first + index);
}

std::optional<std::vector<std::int64_t>> Reading::next() {
  if (pass_->taken == pass_->length) {
    end();
    order_.reset();
    return std::nullopt;
  }
  std::vector<std::int64_t> taken = share(pass_->taken);
  take();
  return taken;
}

}  // namespace allstep::detail
