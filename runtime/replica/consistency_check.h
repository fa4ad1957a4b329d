#pragma once

#include <allstep/group.h>

#include <deque>
#include <optional>

#include "runtime/context/autograd.h"
#include "runtime/kernels/fingerprints.h"
#include "runtime/reducer/parameters.h"
#include "runtime/replica/external_gradients.h"
#include "runtime/replica/sparse_check.h"
#include "runtime/replica/tracked_model.h"

namespace allstep::detail {

/// Finds out whether the ranks' weights have come to differ.
///
/// Each step compares a fingerprint of a part of every tensor. A difference there is only a
/// suspicion, because SAM and MAML move the weights on each rank for the length of a backward.
/// verify() decides, at a moment when they must be equal: an update or a save. For the
/// parameters without a bucket, a SparseCheck chooses the part.
class ConsistencyCheck {
 public:
  ConsistencyCheck(const Group& group, const TrackedModel& model, const BucketOrder& order,
                   bool enabled);

  bool enabled() const { return enabled_; }

  /// After the model has changed: looks at all of each tensor, and at the loss's graph, for a few
  /// steps.
  void start_over();
  /// Forgets all that the group's ranks knew before they changed.
  void on_reconfigure();

  struct Writes {
    bool any = false;
    bool unusual = false;  ///< Unlike those before the last look, as an optimizer's are not.
  };
  /// What has been seen to write the parameters that have buckets since the last look.
  Writes look_for_writes();
  /// Once in each step. Whether the writes to the other parameters have been unusual.
  bool has_unusual_sparse_writes() { return enabled_ && sparse_.has_unusual_writes(); }
  /// Whether anything has written to the parameters that have buckets since allstep's last update.
  bool is_written() const { return written_; }
  /// Passes over the writes so far, which were allstep's own.
  void forget_writes();

  /// Takes a fingerprint as a step opens. All ranks give the same arguments.
  void sample(bool whole, bool whole_sparse);
  /// A step has ended, and its gradients are in `.grad`.
  void notice_gradients() {
    if (enabled_) sparse_.notice_gradients();
  }
  /// What the ranks should compare as a step closes, if anything. A device's is two steps old.
  std::optional<std::uint64_t> take_digest();
  /// A digest of the weights in buckets as they are now, if that needs no wait.
  std::optional<std::uint64_t> digest_now() const;

  void suspect() { suspected_for_ = suspected_for_.value_or(0); }
  /// For how many steps the ranks have had a suspicion.
  std::optional<int> suspected_for() const { return suspected_for_; }
  /// A plain backward is under way, and so sees the weights before anything local moves them.
  void notice_local_pass();
  void close_step();

  /// True in a model's first steps, and seldom after them. It is the time for checks that are slow.
  bool is_thorough() const;
  /// Now and then, looks under the losses for trained tensors that the model lacks.
  void observe_leaves(const std::vector<SeededLoss>& losses);
  /// Whether it has found any. If some rank has, all must call verify_leaves().
  bool has_external_leaves() { return external_.needs_check(model_.module()); }
  void verify_leaves(const Call& call) {
    external_.check(group_, model_.module(), parameters_, call);
  }

  enum class Moment : std::uint8_t {
    Update,
    ShardedUpdate,  ///< For what such an update would mix: the parameters that have buckets.
    NextStep,
    Save
  };
  /// Collective, and waits for the device. Throws on all ranks if their weights differ. Weights
  /// that were moved and moved back may differ by rounding, and then get rank 0's.
  void verify(Moment moment, const Call& call);

 private:
  struct Seen {
    std::int64_t version = 0;
    const void* address = nullptr;
    std::int64_t last_change = 0;
  };

  /// Each parameter, with an empty tensor in the place of those that have no bucket.
  std::vector<at::Tensor> bucketed_weights() const;
  std::vector<std::uint64_t> fingerprints_for(Moment moment);
  bool heal(const std::vector<int>& differing, const Call& call) const;
  [[noreturn]] void refuse(const std::vector<int>& differing, std::uint64_t mine,
                           const Call& call) const;

  const Group& group_;
  const TrackedModel& model_;
  const Parameters& parameters_;
  const BucketOrder& order_;
  SparseCheck sparse_;
  ExternalParameters external_;
  std::int64_t steps_with_this_model_ = 0;
  bool wanted_;
  bool enabled_;
  std::vector<Seen> seen_;
  bool written_ = false;
  bool written_after_backward_ = false;

  std::int64_t steps_ = 0;
  std::int64_t whole_until_ = 0;
  Window window_;
  /// By the step that compares them.
  std::deque<std::pair<std::int64_t, std::vector<Fingerprints>>> samples_;

  std::optional<int> suspected_for_;
  bool local_pass_ = false;  ///< Since the last step closed.
  bool step_had_local_pass_ = false;
  std::optional<Fingerprints> before_local_pass_;
};

}  // namespace allstep::detail
