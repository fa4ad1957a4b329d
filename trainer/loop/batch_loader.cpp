#include "trainer/loop/batch_loader.h"

#include <allstep/trace.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <chrono>

#include "collectives/diagnosis.h"
#include "common/hash.h"
#include "common/seconds.h"
#include "runtime/api/internal.h"
#include "trainer/loop/agreement.h"
#include "trainer/tasks/foreign.h"

namespace allstep::trainer {
namespace {

using detail::change_tensors;

/// Queues the copies on `stream`, where they overlap the step that is being computed.
void start_copy(Share& share, c10::Stream stream) {
  const c10::StreamGuard guard(stream);
  for (Batch& batch : share.micro_batches) {
    batch.data = change_tensors(batch.data, [&](const at::Tensor& tensor) {
      return tensor.is_cpu() ? tensor.pin_memory().to(stream.device(), /*non_blocking=*/true)
                             : tensor;
    });
  }
  share.copied.emplace(stream.device_type()).record(stream);
}

void await_copy(const Share& share, at::Device device) {
  const c10::Stream current = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  share.copied->block(current);
  // The allocator must not give this memory to the next copy while the step still reads it.
  for (const Batch& batch : share.micro_batches) {
    change_tensors(batch.data, [&](const at::Tensor& tensor) {
      tensor.record_stream(current);
      return tensor;
    });
  }
}

bool is_stream(const TrainerJob& job, Split split) {
  const auto* task = dynamic_cast<const ForeignTask*>(job.task.get());
  return task && task->is_stream(split);
}

int threads_for(const TrainerJob& job, Split split) {
  return is_stream(job, split) ? std::min(job.loader_threads(), 1) : job.loader_threads();
}

DistributedSampler make_sampler(const TrainerJob& job, Split split, SamplerOptions options) {
  options.shares = job.config.distributed.shares;
  try {
    return {job.group, job.task->size(split), options};
  } catch (const Error& error) {
    const bool of_key = std::string_view(error.what()).starts_with("shares");
    throw SharedError(
        concat(of_key ? job.config.document.origin("distributed.shares") + ": distributed."
                      : "the task's ",
               error.what()));
  }
}

std::int64_t micro_batch_size_of(const TrainConfig& train) {
  return train.micro_batch_size.count.value_or(train.accumulate == 1 ? kAutoMicroBatchSize : 0);
}

/// Each rank gets one micro-batch of each batch.
SamplerOptions in_order(const TrainerJob& job) {
  const TrainConfig& train = job.config.train;
  const std::int64_t fixed = train.micro_batch_size.count.value_or(0);
  return {.batch_size = fixed > 0 ? fixed * job.group.size()
                                  : (train.batch_size + train.accumulate - 1) / train.accumulate,
          .shuffle = false,
          .seed = 0,
          .micro_batch_size = fixed};
}

}  // namespace

const Batch* Share::micro_batch(detail::SampleRange samples) const {
  if (const auto again = loaded_again.find(samples); again != loaded_again.end()) {
    return again->second.empty() ? nullptr : again->second.data();
  }
  const auto found = std::ranges::find(ranges, samples);
  return found == ranges.end() ? reload(samples) : &micro_batches[found - ranges.begin()];
}

const Batch* Share::reload(detail::SampleRange samples) const {
  Share part = load_again({indices.begin() + samples.begin, indices.begin() + samples.end});
  loaded_again[samples] = std::move(part.micro_batches);
  return micro_batch(samples);
}

DistributedSampler BatchLoader::training_sampler(const TrainerJob& job) {
  const Config& config = job.config;
  // Statistics over a batch, and contrasts within it, need two samples.
  const std::int64_t least = job.mixes_samples() ? 2 : 1;
  return make_sampler(job, Split::Train,
                      {.batch_size = config.train.batch_size,
                       .shuffle = config.data.shuffle && !is_stream(job, Split::Train),
                       .seed = static_cast<std::uint64_t>(config.train.seed),
                       .min_batch = std::min(least, config.train.batch_size),
                       .costs = job.task->costs(),
                       .balance = config.distributed.balance,
                       .micro_batch_size = micro_batch_size_of(config.train)});
}

BatchLoader::BatchLoader(const TrainerJob& job, const DistributedSampler& sampler,
                         std::int64_t epoch, std::int64_t passed)
    : BatchLoader(job, Split::Train, sampler, epoch, passed, job.config.train.accumulate) {}

BatchLoader::BatchLoader(const TrainerJob& job, Split split)
    : BatchLoader(job, split, make_sampler(job, split, in_order(job)), 0, 0, 1) {}

BatchLoader::BatchLoader(const TrainerJob& job, Split split, DistributedSampler sampler,
                         std::int64_t epoch, std::int64_t passed, std::int64_t micro_batches)
    : job_(job),
      split_(split),
      sampler_(std::move(sampler)),
      order_(sampler_.partitioner()->order(epoch)),
      epoch_(epoch),
      micro_batches_(micro_batches),
      seed_(detail::mix(detail::mix(job.config.train.seed, static_cast<int>(split)), epoch)),
      position_(passed),
      cursor_(sampler_.tracker()),
      prefetcher_(passed, sampler_.steps_per_epoch(), threads_for(job, split),
                  [this](std::int64_t step) { return load(step); }) {
  cursor_.begin_at({.epoch = epoch, .batch = passed});
}

Share BatchLoader::next() {
  Share share;
  ++position_;
  cursor_.advance_to(position_, empty());
  run_on_all(job_.group, [&] {
    const Span span(job_.group, "data");
    const auto asked = std::chrono::steady_clock::now();
    share = prefetcher_.next();
    share.seconds_waited = detail::Seconds(std::chrono::steady_clock::now() - asked).count();
    if (share.copied) await_copy(share, job_.group.device());
  });
  for (const auto& [index, reason] : share.skipped)
    detail::warn(printable("skipped a sample: " + reason));
  share.load_again = [this](std::vector<std::int64_t> indices) {
    const detail::SampleRange all{0, std::ssize(indices)};
    Share part = load(std::move(indices), {all});
    if (part.copied) await_copy(part, job_.group.device());
    return part;
  };
  return share;
}

std::int64_t BatchLoader::samples_before(std::int64_t step) const {
  return sampler_.partitioner()->batching().samples_in(step);
}

std::int64_t BatchLoader::count_micro_batches(std::int64_t step, std::int64_t own_samples) const {
  if (!job_.mixes_samples()) return std::min(micro_batches_, own_samples);
  // All ranks need the same number, and each micro-batch two samples among them. With uneven shares
  // only the largest is sure to have any.
  const SamplerOptions& options = sampler_.partitioner()->batching().options;
  const bool even = options.shares.empty() && !options.costs.defined() && !options.balance;
  const std::int64_t samples = samples_before(step + 1) - samples_before(step);
  const int ranks = job_.group.size();
  return std::clamp<std::int64_t>(samples / (even ? std::max(ranks, 2) : 2 * ranks), 1,
                                  micro_batches_);
}

Share BatchLoader::load(std::int64_t step) const {
  const Span span(job_.group, "load");
  DistributedSampler::Indices indices = sampler_.partitioner()->share(*order_, step);
  const detail::SampleRange all{0, std::ssize(indices)};
  detail::MicroBatcher& batcher = sampler_.partitioner()->micro_batcher();
  if (batcher.micro_batch_size() == 0) {
    return load(std::move(indices), detail::cut_evenly(all, count_micro_batches(step, all.size())));
  }
  // A collective task runs on an empty share too.
  const bool runs_empty = all.size() == 0 && job_.task->collective();
  Share share = load(std::move(indices), runs_empty ? std::vector{all} : batcher.cut(all));
  share.batcher = &batcher;
  return share;
}

Share BatchLoader::load(std::vector<std::int64_t> indices,
                        const std::vector<detail::SampleRange>& ranges) const {
  std::unique_lock lock(stream_mutex_, std::defer_lock);
  if (is_stream(job_, split_)) lock.lock();
  Share share{.indices = std::move(indices)};
  for (const detail::SampleRange& range : ranges) {
    const auto first = share.indices.begin();
    Selection selection{split_, {first + range.begin, first + range.end}, {}, epoch_};
    for (const std::int64_t index : selection.indices)
      selection.seeds.push_back(detail::mix(seed_, index));
    Batch batch = job_.task->load(selection);
    const auto earlier = std::ssize(share.loaded);
    std::ranges::copy_if(selection.indices, std::back_inserter(share.loaded),
                         [&](std::int64_t index) { return !batch.skipped.contains(index); });
    batch.samples = std::ssize(share.loaded) - earlier;
    share.skipped.insert(batch.skipped.begin(), batch.skipped.end());
    if (batch.skipped.size() < selection.indices.size() || job_.task->collective()) {
      share.micro_batches.push_back(std::move(batch));
      share.ranges.push_back(range);
    }
  }
  if (job_.copy_stream) start_copy(share, *job_.copy_stream);
  return share;
}

}  // namespace allstep::trainer
