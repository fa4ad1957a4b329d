#pragma once

#include <c10/util/ArrayRef.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

// LibTorch's loader asks its sampler for batches ahead of the loop, and never tells it which have
// been delivered. So the loader is specialised for allstep's sampler, to count them as they leave.

namespace allstep {

class DistributedSampler;

namespace detail {

class BatchPartitioner;
class CursorTracker;
class ShareReader;

/// A DistributedSampler in the form that LibTorch's loader expects. Copies read the same pass.
class LoaderRequests {
 public:
  struct BatchRequestType {
    std::vector<std::size_t> indices;
    /// The loader rejects an empty request, and may drop a short one on some ranks only.
    static std::size_t size() { return SIZE_MAX; }
    operator c10::ArrayRef<std::size_t>() const { return indices; }
  };

  explicit LoaderRequests(const DistributedSampler& sampler);

  /// Owns a pass's cursor. When the loop asks for a batch, call it with a function that fetches one
  /// and returns whether there was any.
  using Delivery = std::function<void(const std::function<bool()>& fetch)>;
  Delivery begin_pass();

  static void reset() {}
  std::optional<BatchRequestType> next(std::size_t batch_size);

 private:
  std::shared_ptr<CursorTracker> tracker_;
  std::shared_ptr<BatchPartitioner> partitioner_;
  std::shared_ptr<std::shared_ptr<ShareReader>> shares_;
};

}  // namespace detail
}  // namespace allstep

// Declared, not included, since LibTorch's data headers are slow to compile.
namespace torch::data {

template <typename Dataset, typename Sampler>
class StatelessDataLoader;
template <typename Batch>
class Iterator;
namespace detail {
template <typename Batch>
struct ValidIterator;
}  // namespace detail

template <typename Dataset>
class StatelessDataLoader<Dataset, allstep::DistributedSampler>
    : public StatelessDataLoader<Dataset, allstep::detail::LoaderRequests> {
  using Base = StatelessDataLoader<Dataset, allstep::detail::LoaderRequests>;
  using Batch = typename Dataset::BatchType;

 public:
  template <typename Options>
  StatelessDataLoader(Dataset dataset, const allstep::DistributedSampler& sampler, Options options)
      : StatelessDataLoader(allstep::detail::LoaderRequests(sampler), std::move(dataset),
                            std::move(options)) {}

  Iterator<Batch> begin() {
    auto deliver = requests_.begin_pass();
    Base::begin();
    return Iterator<Batch>(
        std::make_unique<detail::ValidIterator<Batch>>([this, deliver = std::move(deliver)] {
          std::optional<Batch> batch;
          deliver([&] {
            auto next = this->next();
            if (next) batch.emplace(std::move(*next));
            return batch.has_value();
          });
          return batch;
        }));
  }

 private:
  /// The ranks take each batch together, so batches must leave in order.
  template <typename Options>
  StatelessDataLoader(allstep::detail::LoaderRequests requests, Dataset dataset, Options options)
      : Base(std::move(dataset), requests, options.enforce_ordering(true)),
        requests_(std::move(requests)) {}

  allstep::detail::LoaderRequests requests_;
};

}  // namespace torch::data
