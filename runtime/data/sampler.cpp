#include <allstep/sampler.h>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/data/default_seed.h"
#include "runtime/data/epoch_iterator.h"
#include "runtime/data/epoch_order.h"
#include "runtime/data/partitioner.h"
#include "runtime/data/samplers_in_use.h"

namespace allstep {
namespace {

using detail::concat;
using detail::Cursor;
using detail::EpochIterator;

Cursor cursor_after(std::int64_t batches, std::int64_t per_epoch) {
  if (per_epoch == 0) return {};
  return {batches / per_epoch, batches % per_epoch, batches / per_epoch};
}

/// Release 0.1 saved a position in batches, and its first checkpoints had only their step.
Value cursor_from_position(const Value& place, std::int64_t per_epoch) {
  const Cursor cursor = cursor_after(place["position"].as<std::int64_t>(), per_epoch);
  Dict fields{{"epoch", cursor.epoch}, {"batch", cursor.batch}};
  for (const auto& [old_key, key] : {std::pair("first_epoch", "epochs_trained"),
                                     {"next_epoch", "next_epoch"},
                                     {"trained", "feeds_steps"}}) {
    if (const Value* value = place.find(old_key)) fields.emplace_back(key, *value);
  }
  return fields;
}

}  // namespace

namespace detail {

/// Cuts this rank's shares of an epoch, from a cursor on.
class ShareReader {
 public:
  ShareReader(std::shared_ptr<BatchPartitioner> partitioner, const Cursor& cursor)
      : partitioner_(std::move(partitioner)),
        order_(partitioner_->order(cursor.epoch)),
        batch_(cursor.at_end ? partitioner_->batching().steps : cursor.batch) {}

  std::int64_t batch() const { return batch_; }
  bool at_end() const { return batch_ >= partitioner_->batching().steps; }

  std::optional<DistributedSampler::Indices> next() {
    if (at_end()) return std::nullopt;
    return partitioner_->share(*order_, batch_++);
  }

 private:
  std::shared_ptr<BatchPartitioner> partitioner_;
  std::shared_ptr<EpochOrder> order_;
  std::int64_t batch_;
};

LoaderRequests::LoaderRequests(const DistributedSampler& sampler)
    : tracker_(sampler.tracker()),
      partitioner_(sampler.partitioner()),
      shares_(std::make_shared<std::shared_ptr<ShareReader>>()) {
  if (partitioner_->micro_batcher().micro_batch_size() != 0) {
    throw Error(
        "LibTorch's loader collates a share whole, so it cannot follow the sampler's "
        "micro_batch_size: loop over the sampler, and give its shares to forward_backward()");
  }
}

LoaderRequests::Delivery LoaderRequests::begin_pass() {
  const auto iterator = std::make_shared<EpochIterator>(tracker_);
  *shares_ = std::make_shared<ShareReader>(partitioner_, iterator->begin());
  return [iterator, batch = (*shares_)->batch(),
          batches = partitioner_->batching().steps](const std::function<bool()>& fetch) mutable {
    iterator->begin_load();
    const bool delivered = fetch();
    iterator->end_load();
    if (!delivered) return iterator->end();
    ++batch;
    iterator->advance_to(batch, batch == batches);
  };
}

std::optional<LoaderRequests::BatchRequestType> LoaderRequests::next(std::size_t /*batch_size*/) {
  const auto share = (*shares_)->next();
  if (!share) return std::nullopt;
  return BatchRequestType{{share->begin(), share->end()}};
}

}  // namespace detail

DistributedSampler::DistributedSampler(const Group& group, std::int64_t size,
                                       const SamplerOptions& options, const Call& call) {
  detail::Comm& state = group.state();
  const int first_generation = state.is_elastic() ? 1 : 0;
  // The shares are then for the ranks that the job was started with, by global rank.
  const bool by_id = state.connection.generation > first_generation || state.is_joining() ||
                     (state.is_elastic() &&
                      std::ssize(options.shares) == state.connection.membership->ranks_started());
  if (!by_id && !options.shares.empty() && std::ssize(options.shares) != group.size()) {
    throw Error(concat("shares needs a number for each of the ", group.size(), " ranks, but has ",
                       options.shares.size()));
  }
  partitioner_ = std::make_shared<detail::BatchPartitioner>(detail::make_batching(size, options),
                                                            state.host().members(), by_id);
  const detail::MicroBatcher& batcher = partitioner_->micro_batcher();
  batcher.warn_of_idle_ranks(group, options.batch_size);
  detail::CursorTracker::Options tracking{.checks_read_ahead = options.check_read_ahead,
                                          .has_fixed_micro_batches = batcher.is_fixed()};
  if (!options.seed) {
    tracking.default_seed = detail::default_seed(group, options.shuffle, call);
    partitioner_->reseed(*tracking.default_seed);
  }
  tracker_ = detail::SamplersInUse::of(state).add(tracking, partitioner_, group.device());
}

std::int64_t DistributedSampler::steps_per_epoch() const { return partitioner_->batching().steps; }
std::vector<double> DistributedSampler::shares() const { return partitioner_->shares(); }
std::int64_t DistributedSampler::first_epoch() const { return tracker_->first_epoch(); }
void DistributedSampler::set_epoch(std::int64_t epoch) { tracker_->set_epoch(epoch); }
void DistributedSampler::on_track() { tracker_->track(); }

void DistributedSampler::seek(std::int64_t steps) {
  if (steps < 0) throw Error(concat("a sampler cannot seek to step ", steps));
  tracker_->seek(cursor_after(steps, steps_per_epoch()));
  partitioner_->start_over();
}

DistributedSampler::Iterator DistributedSampler::begin() const {
  Iterator first;
  first.cursor_ = std::make_shared<EpochIterator>(tracker_);
  first.shares_ = std::make_shared<detail::ShareReader>(partitioner_, first.cursor_->begin());
  ++first;
  return first;
}

DistributedSampler::Iterator& DistributedSampler::Iterator::operator++() {
  share_ = shares_->next();
  share_ ? cursor_->advance_to(shares_->batch(), shares_->at_end()) : cursor_->end();
  return *this;
}

DistributedSampler::Epoch DistributedSampler::epoch(std::int64_t epoch) const {
  if (epoch < 0) throw Error(concat("there is no epoch ", epoch));
  Epoch listed;
  detail::ShareReader shares(partitioner_, tracker_->start_of(epoch));
  listed.tracker_ = tracker_;
  listed.epoch_ = epoch;
  listed.first_ = shares.batch();
  while (auto share = shares.next()) listed.push_back(std::move(*share));
  // A loop over a plain copy cannot be followed: for the tracker it has taken all batches at once.
  const auto whole = listed.new_cursor();
  listed.empty() ? whole->end() : whole->take_all(shares.batch());
  return listed;
}

std::shared_ptr<EpochIterator> DistributedSampler::Epoch::new_cursor() const {
  if (!tracker_) return nullptr;
  auto cursor = std::make_shared<EpochIterator>(tracker_);
  cursor->begin_at(tracker_->start_of(epoch_));
  return cursor;
}

void DistributedSampler::Epoch::hand_out(EpochIterator* cursor, std::ptrdiff_t index) const {
  if (cursor == nullptr) return;
  if (index == std::ssize(*this)) return cursor->end();
  cursor->advance_to(first_ + index + 1, index + 1 == std::ssize(*this));
}

DistributedSampler::Epoch::Iterator DistributedSampler::Epoch::begin() const {
  const std::shared_ptr<EpochIterator> cursor = new_cursor();
  loop_ = cursor;
  return {this, cursor, 0};
}

const DistributedSampler::Indices& DistributedSampler::Epoch::operator[](std::size_t index) const {
  if (loop_.expired()) {
    if (!by_index_) by_index_ = new_cursor();
    hand_out(by_index_.get(), static_cast<std::ptrdiff_t>(index));
  }
  return at(index);
}

Value DistributedSampler::state() const {
  Dict fields{{"settings", partitioner_->batching().settings(partitioner_->seed())},
              {"cursor", tracker_->state()}};
  if (partitioner_->balances()) fields.emplace_back("balance", partitioner_->measured_shares());
  return fields;
}

void DistributedSampler::restore(const Value& state) {
  const detail::Batching& batching = partitioner_->batching();
  const std::uint64_t seed =
      batching.options.seed.value_or(state["settings"]["seed"].as<std::int64_t>());
  for (const auto& [key, value] : batching.settings(seed)) {
    const auto saved = state["settings"][key].as<std::int64_t>();
    if (saved == value.as<std::int64_t>()) continue;
    throw Error(concat("the sampler's ", key, " is ", value.as<std::int64_t>(), ", but was ", saved,
                       " when its state was saved"));
  }
  const Value* cursor = state.find("cursor");
  tracker_->load_state(cursor != nullptr ? *cursor
                                         : cursor_from_position(state["place"], steps_per_epoch()));
  tracker_->set_default_seed(seed);
  partitioner_->reseed(seed);
  partitioner_->start_over();
  if (const Value* shares = state.find("balance")) partitioner_->restore_shares(*shares);
}

detail::StateDict DistributedSampler::state_dict(detail::Scope /*scope*/) {
  const Value fields = state();
  detail::StateDict result;
  for (const auto& [key, value] : fields.as<Dict>()) result.fields.push_back({key, value});
  return result;
}

void DistributedSampler::load_state_dict(const detail::StateSource& source,
                                         detail::Scope /*scope*/) {
  Dict fields;
  for (const char* key : {"settings", "cursor", "place", "balance"}) {
    if (source.has(key)) fields.emplace_back(key, source.get(key));
  }
  if (!source.has("place")) fields.emplace_back("place", Dict{{"position", source.step()}});
  restore(fields);
}

}  // namespace allstep
