#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

namespace allstep::detail {

/// Fails all that waits or starts in some groups, for a reason that is learnt outside them. Any
/// thread may use it.
class AbortSignal {
 public:
  /// A later call replaces the failure.
  void raise(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    failure_ = std::move(failure);
    raised_ = true;
  }

  bool is_raised() const { return raised_; }

  void check() const {
    if (!raised_) return;
    const std::lock_guard lock(mutex_);
    std::rethrow_exception(failure_);
  }

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> raised_ = false;
  std::exception_ptr failure_;
};

/// The processes of a group, and which of them this one is.
///
/// A rank is a place in one group. An id is a process's rank in the job's first group, or for one
/// that joins later a number that no other has had. It stays the same in sub-groups and on later
/// connections, and is what errors and warnings call its rank.
class Members {
 public:
  /// A whole job, in which ranks and ids are the same.
  Members(int rank, int size) : rank_(rank), ids_(size > 0 ? size : 0) {
    std::iota(ids_.begin(), ids_.end(), 0);
  }
  Members(int rank, std::vector<int> ids, std::shared_ptr<const AbortSignal> abort_signal = {})
      : rank_(rank), ids_(std::move(ids)), abort_signal_(std::move(abort_signal)) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ids_.size()); }
  int id() const { return id_of(rank_); }
  int id_of(int rank) const { return ids_.at(rank); }
  const std::vector<int>& ids() const { return ids_; }

  std::vector<int> ids_of(std::vector<int> ranks) const {
    for (int& rank : ranks) rank = id_of(rank);
    return ranks;
  }

  /// Throws once the launcher has dissolved the group. Every wait for a peer calls it now and then.
  void check_alarm() const {
    if (abort_signal_) abort_signal_->check();
  }
  /// Whether the job can go on after this group has failed.
  bool can_regroup() const { return abort_signal_ != nullptr; }
  bool is_dissolved() const { return abort_signal_ && abort_signal_->is_raised(); }

 private:
  int rank_;
  std::vector<int> ids_;
  std::shared_ptr<const AbortSignal> abort_signal_;
};

}  // namespace allstep::detail
