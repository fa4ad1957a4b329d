#pragma once

#include <cstdint>
#include <optional>

namespace allstep::detail {

/// A place in the data: the next global batch. It does not depend on the ranks.
struct Cursor {
  std::int64_t epoch = 0;  ///< The number that seeds the order.
  std::int64_t batch = 0;
  /// The index of the user's loop over epochs. It lags behind `epoch` if the program also evaluates
  /// on its training data.
  std::int64_t epochs_trained = 0;
  bool at_end = false;  ///< The epoch is known to have no batch left.
  /// Of the batch before, where the order is the user's and not a function of `epoch`.
  std::optional<std::int64_t> checksum = {};
};

}  // namespace allstep::detail
