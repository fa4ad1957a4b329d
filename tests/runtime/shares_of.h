#pragma once

#include "runtime/data/epoch_order.h"
#include "runtime/data/partitioner.h"

namespace testing_allstep {

/// The shares of an epoch that `rank` would get in a job of `ranks`.
inline std::vector<allstep::DistributedSampler::Indices> shares_of(
    int rank, int ranks, std::int64_t size, const allstep::SamplerOptions& options,
    std::int64_t epoch) {
  allstep::detail::BatchPartitioner partitioner(allstep::detail::make_batching(size, options),
                                                {rank, ranks}, /*by_id=*/false);
  std::vector<allstep::DistributedSampler::Indices> shares;
  shares.reserve(partitioner.batching().steps);
  for (std::int64_t batch = 0; batch < partitioner.batching().steps; ++batch) {
    shares.push_back(partitioner.share(*partitioner.order(epoch), batch));
  }
  return shares;
}

}  // namespace testing_allstep
