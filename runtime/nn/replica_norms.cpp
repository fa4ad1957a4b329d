#include "runtime/nn/replica_norms.h"

#include <algorithm>
#include <map>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/context/sharded_parameters.h"
#include "runtime/context/training_context.h"
#include "runtime/nn/batch_norm.h"

namespace allstep::detail {
namespace {

/// A step of one replica may run the layers of another, as a GAN's critic runs its generator.
struct NormsOfGroup {
  static std::vector<std::weak_ptr<ReplicaNorms*>>& living(Comm& group) {
    auto& all = group.attachments.get<NormsOfGroup>().replicas;
    std::erase_if(all, [](const auto& replica) { return replica.expired(); });
    return all;
  }

  std::vector<std::weak_ptr<ReplicaNorms*>> replicas;
};

}  // namespace

bool may_have_several_ranks(const Group& group) {
  return group.size() > 1 || group.state().is_elastic();
}

ReplicaNorms::ReplicaNorms(const Group& group, const Model& model, int replica,
                           std::optional<BatchNormMode> chosen, const Call& call)
    : group_(group),
      model_(model),
      replica_(replica),
      meetings_(NormMeetings::of(group)),
      is_chosen_(chosen.has_value()),
      mode_(chosen.value_or(BatchNormMode::Sync)) {
  NormsOfGroup::living(group.state()).push_back(handle_);
  group.barrier(
      call.as(concat("a Replica with batch_norm = ", is_chosen_ ? mode_name() : "unset")));
  follow(/*after_forward=*/false, call);
}

const char* ReplicaNorms::mode_name() const {
  return mode_ == BatchNormMode::Sync ? "sync" : "local";
}

bool ReplicaNorms::resume(const std::string& saved) {
  const BatchNormMode mode = saved == "sync" ? BatchNormMode::Sync : BatchNormMode::Local;
  if (is_chosen_ || mode == mode_) return false;
  mode_ = mode;
  list_layers();
  return true;
}

std::vector<SyncedLayer> ReplicaNorms::list_layers() {
  std::vector<SyncedLayer> layers = model_.sync_layers(
      group_, replica_, mode_ == BatchNormMode::Sync && may_have_several_ranks(group_));
  has_layers_ = !layers.empty();
  const auto late = std::ranges::find_if(layers, &SyncedLayer::is_late);
  if (late != layers.end()) late_layer_ = late->name;
  return layers;
}

void ReplicaNorms::follow(bool after_forward, const Call& call) {
  list_layers();
  const std::string late = std::exchange(late_layer_, {});
  bool has_layers = false;
  bool has_shards = false;
  for (const auto& living : NormsOfGroup::living(group_.state())) {
    const ReplicaNorms& other = **living.lock();
    has_layers = has_layers || other.has_layers_;
    has_shards = has_shards || other.model_.sharded;
  }
  const std::vector<std::uint8_t> any = group_.state().reduce<std::uint8_t>(
      {has_layers, !late.empty(), has_shards}, ReduceOp::Max, call.as("look for BatchNorm"));
  meetings_.are_held = any[0] != 0 && group_.size() > 1;
  meetings_.serve_shards = nullptr;
  if (any[2] != 0 && group_.size() > 1) {
    meetings_.serve_shards = std::bind_front(serve_shards, std::ref(group_.state()));
  }
  if (!after_forward || any[1] == 0) return;
  throw Error(concat("BatchNorm layer ", late, late.empty() ? "" : " ",
                     "was added after the Replica was made, so before the step at ", call.place(),
                     " it has seen only one rank's share. It sees the global batch from now on: "
                     "run forward again, or add an allstep SyncBatchNorm in the first place"));
}

bool ReplicaNorms::holds_meetings() const {
  if (meetings_.serve_shards) return true;
  return meetings_.are_held &&
         !TrainingContext::of(group_.state()).graph_collectives.norms_are_local;
}

void ReplicaNorms::serve_until_idle(const Call& call) {
  if (holds_meetings()) serve(/*will_return=*/true, call);
}

void ReplicaNorms::serve_forward(bool expects_more, const Call& call) {
  serves_backward_ = holds_meetings() && serve(expects_more || meetings_.serve_shards, call);
}

void ReplicaNorms::serve_backward(bool is_last, bool had_samples, const Call& call) {
  if (!std::exchange(serves_backward_, false)) return;
  has_left_rows_out_ = false;
  while (serve(/*will_return=*/!is_last, call) && is_last) {
  }
  if (!had_samples || !has_left_rows_out_) return;
  throw Error(concat("the loss at ", call.place(),
                     " does not depend on a BatchNorm layer that has seen this rank's samples, but "
                     "other ranks' losses do, so their gradient cannot reach these samples. Keep "
                     "the layer's output in the loss with a factor of 0, or make the Replica with "
                     "batch_norm=\"local\""));
}

void ReplicaNorms::serve_evaluation(bool has_ended, const Call& call) {
  while (meetings_.serve_shards && serve(/*will_return=*/!has_ended, call) && has_ended) {
  }
}

// In a meeting, the upper half of a request is the number of its replica.
void ReplicaNorms::request_shards(std::uint32_t request, const Call& call) {
  if (group_.size() > 1)
    meetings_.request_shards(group_, std::int64_t{replica_} << 32 | request, call);
}

void ReplicaNorms::serve_shards(Comm& group, std::int64_t request) {
  for (const auto& living : NormsOfGroup::living(group)) {
    const ReplicaNorms& norms = **living.lock();
    if (norms.replica_ == request >> 32) return norms.model_.sharded->serve(request & UINT32_MAX);
  }
  throw Error("another rank runs a sharded model whose Replica this rank has deleted");
}

bool ReplicaNorms::serve(bool will_return, const Call& call) {
  std::optional<std::map<std::int64_t, SyncedLayer>> layers;  // Listed only if one is needed.
  while (true) {
    const NormMeetings::Outcome meeting = meetings_.attend_idle(group_, will_return, call);
    if (!meeting.request) return meeting.any_will_return;
    const NormRequest& request = *meeting.request;
    has_left_rows_out_ = has_left_rows_out_ || meetings_.gave_rows_to(request.backward_of);
    if (request.updates_running && !layers) {
      layers.emplace();
      for (const auto& replica : NormsOfGroup::living(group_.state())) {
        for (const SyncedLayer& layer : (*replica.lock())->list_layers()) {
          layers->emplace(id_of_layer(layer.name), layer);
        }
      }
    }
    serve_batch_norm(group_, request,
                     request.updates_running ? (*layers)[request.layer] : SyncedLayer(), call);
  }
}

}  // namespace allstep::detail
