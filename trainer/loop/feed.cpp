#include "trainer/loop/feed.h"

#include <allstep/trace.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "collectives/diagnosis.h"
#include "common/cpus.h"
#include "common/hash.h"
#include "trainer/loop/agreement.h"

namespace allstep::trainer {
namespace {

using TensorChange = std::function<at::Tensor(const at::Tensor&)>;

Value change_tensors(const Value& value, const TensorChange& change) {
  return std::visit(
      [&]<typename Kind>(Kind content) -> Value {  // NOLINT(performance-unnecessary-value-param)
        if constexpr (std::is_same_v<Kind, at::Tensor>) {
          return change(content);
        } else if constexpr (std::is_same_v<Kind, Dict>) {
          for (auto& [key, field] : content) field = change_tensors(field, change);
          return content;
        } else if constexpr (std::is_base_of_v<std::vector<Value>, Kind>) {
          for (Value& item : content) item = change_tensors(item, change);
          return content;
        } else {
          return value;
        }
      },
      value.variant());
}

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

int loader_threads(const TrainerJob& job) {
  const DataConfig& data = job.config.data;
  if (data.threads) return static_cast<int>(*data.threads);
  // On a CPU the model uses all of the rank's cores, so a thread pays only for slow loading.
  const bool on_cpu = job.group.device().is_cpu();
  if (on_cpu && data.format != "images" && data.resize.empty()) return 0;
  const int cores = detail::usable_cpus();
  return std::clamp(on_cpu ? cores : cores - 1, 1, 8);
}

SamplerOptions training_options(const TrainerJob& job) {
  const Config& config = job.config;
  return {
      .batch_size = config.train.batch_size,
      .shuffle = config.data.shuffle,
      .seed = static_cast<std::uint64_t>(config.train.seed),
      // Statistics over a batch, and contrasts within it, need two samples.
      .min_batch = job.task->collective() ? std::min<std::int64_t>(2, config.train.batch_size) : 1};
}

SamplerOptions in_order(const TrainConfig& train) {
  return {.batch_size = (train.batch_size + train.accumulate - 1) / train.accumulate,
          .shuffle = false};
}

}  // namespace

Feed::Feed(const TrainerJob& job, std::int64_t epoch, std::int64_t passed)
    : Feed(job, Split::Train, training_options(job), epoch, passed, job.config.train.accumulate) {}

Feed::Feed(const TrainerJob& job, Split split)
    : Feed(job, split, in_order(job.config.train), 0, 0, 1) {}

std::int64_t Feed::steps_per_epoch(const TrainerJob& job) {
  return DistributedSampler(job.group, job.task->size(Split::Train), training_options(job))
      .steps_per_epoch();
}

Feed::Feed(const TrainerJob& job, Split split, const SamplerOptions& options, std::int64_t epoch,
           std::int64_t passed, std::int64_t micro_batches)
    : job_(job),
      split_(split),
      size_(job.task->size(split)),
      batch_size_(options.batch_size),
      micro_batches_(micro_batches),
      seed_(detail::mix(detail::mix(job.config.train.seed, static_cast<int>(split)), epoch)),
      shares_(DistributedSampler(job.group, size_, options).epoch(epoch)),
      position_(passed),
      prefetcher_(passed, std::ssize(shares_), loader_threads(job),
                  [this](std::int64_t step) { return load(step); }) {}

Share Feed::next() {
  Share share;
  ++position_;
  together(job_.group, [&] {
    const Span span(job_.group, "data");
    share = prefetcher_.next();
    if (share.copied) await_copy(share, job_.group.device());
  });
  for (const auto& [index, reason] : share.skipped)
    detail::warn(printable("skipped a sample: " + reason));
  return share;
}

std::int64_t Feed::samples_before(std::int64_t step) const {
  return step == std::ssize(shares_) ? size_ : step * batch_size_;
}

std::int64_t Feed::count_micro_batches(std::int64_t step) const {
  if (!job_.task->collective()) return std::min(micro_batches_, std::ssize(shares_[step]));
  // All ranks need the same number, and each micro-batch two samples among them.
  const std::int64_t samples = samples_before(step + 1) - samples_before(step);
  return std::clamp<std::int64_t>(samples / std::max(job_.group.size(), 2), 1, micro_batches_);
}

Share Feed::load(std::int64_t step) const {
  const Span span(job_.group, "load");
  const DistributedSampler::Indices& indices = shares_[step];
  const std::int64_t count = count_micro_batches(step);
  const auto cut = [&](std::int64_t part) {
    return indices.begin() + std::ssize(indices) * part / count;
  };
  Share share;
  for (std::int64_t part = 0; part < count; ++part) {
    Selection selection{split_, {cut(part), cut(part + 1)}};
    for (const std::int64_t index : selection.indices)
      selection.seeds.push_back(detail::mix(seed_, index));
    Batch batch = job_.task->load(selection);
    std::ranges::copy_if(selection.indices, std::back_inserter(share.loaded),
                         [&](std::int64_t index) { return !batch.skipped.contains(index); });
    share.skipped.insert(batch.skipped.begin(), batch.skipped.end());
    if (batch.skipped.size() < selection.indices.size() || job_.task->collective()) {
      share.micro_batches.push_back(std::move(batch));
    }
  }
  if (job_.copy_stream) start_copy(share, *job_.copy_stream);
  return share;
}

}  // namespace allstep::trainer
