#pragma once

#include <allstep/sampler.h>
#include <allstep/value.h>

#include <algorithm>
#include <cstdint>

namespace allstep::detail {

/// How a data set is cut into global batches.
struct Batching {
  std::int64_t size = 0;
  SamplerOptions options;
  std::int64_t steps = 0;  ///< Batches in an epoch.

  /// How many samples the first `batches` of an epoch have.
  std::int64_t samples_in(std::int64_t batches) const {
    return batches == steps && !options.drop_last ? size
                                                  : std::min(batches * options.batch_size, size);
  }

  /// The options on which the global batches depend, as whole numbers.
  Dict settings(std::uint64_t seed) const;
};

/// Throws if an option is out of range.
Batching make_batching(std::int64_t size, SamplerOptions options);

}  // namespace allstep::detail
