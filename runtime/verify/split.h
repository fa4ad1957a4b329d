#pragma once

#include <cstdint>
#include <vector>

namespace allstep::detail {

/// How `allstep verify` splits every batch. If it is uneven, the last rank gives a third of its
/// samples to the first, since even shares hide a wrong weight.
struct Split {
  int rank = 0;
  int ranks = 1;
  bool is_uneven = false;
  /// Whether the ranks take samples by turns, as from allstep's sampler, or one block each.
  bool by_turns = true;

  std::int64_t count(std::int64_t samples, int of_rank) const {
    const std::int64_t given = is_uneven ? samples / ranks / 3 : 0;
    return samples / ranks + (of_rank < samples % ranks ? 1 : 0) + (of_rank == 0 ? given : 0) -
           (of_rank == ranks - 1 ? given : 0);
  }

  std::vector<std::int64_t> positions(std::int64_t samples) const {
    std::vector<std::int64_t> own;
    std::int64_t first = 0;
    for (int earlier = 0; earlier < rank; ++earlier) first += count(samples, earlier);
    for (std::int64_t position = 0; position < samples; ++position) {
      const int in_turn = static_cast<int>(position % ranks);
      const int taker = position / ranks < count(samples, in_turn) ? in_turn : 0;
      const bool is_in_block = position >= first && position < first + count(samples, rank);
      if (by_turns ? taker == rank : is_in_block) own.push_back(position);
    }
    return own;
  }
};

}  // namespace allstep::detail
