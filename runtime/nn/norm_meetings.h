#pragma once

#include <allstep/group.h>

#include <deque>
#include <functional>
#include <optional>

namespace allstep::detail {

/// One collective of a batch norm layer: all that a rank needs to attend it without samples.
struct NormRequest {
  std::int64_t layer = 0;  ///< The id_of_layer().
  /// The number of the forward pass that this is the backward of. 0 for a forward pass.
  std::int64_t backward_of = 0;
  std::int64_t channels = 0;
  at::ScalarType type = at::kFloat;  ///< Of the statistics.
  bool on_cpu = true;
  bool updates_running = false;
  std::optional<double> momentum;
  double eps = 0;
};

std::int64_t id_of_layer(const std::string& name);

/// Lets a rank that runs no model take part in the collectives of the others' batch norm layers.
///
/// A meeting is a small all-reduce on the host before each such collective. Each rank either makes
/// the request or is idle, and an idle rank then serves the request with an empty batch.
///
/// FSDP2's collectives are asked for in the same meetings, so that an idle rank need not know which
/// kind comes next. They go first, and all other ranks serve them, whatever those have come for.
class NormMeetings {
 public:
  struct Outcome {
    std::optional<NormRequest> request;  ///< Unset if all ranks are idle.
    std::int64_t number = 0;             ///< Of this meeting.
    bool any_idle = false;
    bool any_will_return = false;
  };

  static NormMeetings& of(const Group& group);

  /// Collective if meetings are held. Ranks whose calls have other labels get a MismatchError.
  Outcome request(const Group& group, const NormRequest& request, bool has_rows, const Call& call);
  /// Collective. `will_return` says that this rank comes to more meetings in this step.
  Outcome attend_idle(const Group& group, bool will_return, const Call& call);

  /// Collective. Serves the other ranks' sharded parameters until it is the turn of `request`,
  /// which the caller must then carry out. The highest request goes first.
  void request_shards(const Group& group, std::int64_t request, const Call& call);

  /// Whether this rank had samples in the recent forward pass with this number.
  bool gave_rows_to(std::int64_t number) const;

  /// The same on all ranks: whether a replica of the group has layers that span the ranks.
  bool are_held = false;
  /// Set on all ranks if a replica of the group has sharded parameters.
  std::function<void(std::int64_t request)> serve_shards;

 private:
  Outcome meet(const Group& group, const NormRequest* request, bool will_return, const Call& call);
  /// Collective. The highest of what the ranks have `said`, field by field.
  std::vector<std::int64_t> exchange(const Group& group, std::vector<std::int64_t> said,
                                     const Call& call) const;

  std::int64_t held_ = 0;
  std::deque<std::int64_t> with_rows_;
};

}  // namespace allstep::detail
