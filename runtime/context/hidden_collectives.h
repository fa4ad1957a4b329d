#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>

namespace allstep::detail {

/// When a model's collectives ran without making a node, by autograd's sequence numbers. Re-entrant
/// checkpointing runs them so, inside a node of its own whose backward runs them again.
class HiddenCollectives {
 public:
  void add(std::uint64_t next_sequence_number) {
    constexpr std::size_t kMost = 4096;
    const std::lock_guard lock(mutex_);
    numbers_.insert(next_sequence_number);
    if (numbers_.size() > kMost) numbers_.erase(numbers_.begin());
  }

  bool empty() const {
    const std::lock_guard lock(mutex_);
    return numbers_.empty();
  }

  /// Whether one ran after node `earlier` was made, and before node `later` was.
  bool between(std::uint64_t earlier, std::uint64_t later) const {
    const std::lock_guard lock(mutex_);
    const auto next = numbers_.upper_bound(earlier);
    return next != numbers_.end() && *next <= later;
  }

 private:
  mutable std::mutex mutex_;
  std::set<std::uint64_t> numbers_;
};

}  // namespace allstep::detail
