#include "runtime/step/replica_state.h"

#include <allstep/gather.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "runtime/checkpoint/model_state.h"
#include "runtime/step/model_sync.h"
#include "runtime/step/random.h"

namespace allstep::detail {
namespace {

ReplicaOptions resolved(ReplicaOptions options, at::Device device) {
  if (!(options.bucket_mb > 0)) throw Error("bucket_mb must be a positive number");
  if (const auto& scaling = options.loss_scaling) {
    if (!(scaling->initial > 0 && std::isfinite(scaling->initial)) ||
        scaling->growth_interval < 1) {
      throw Error("the initial loss scale and its growth interval must be positive");
    }
    if (options.non_finite != NonFinite::Auto && options.non_finite != NonFinite::Skip) {
      throw Error(
          "loss scaling finds its scale by overflowing, so non_finite must be auto or skip");
    }
    options.non_finite = NonFinite::Skip;
  }
  if (options.non_finite == NonFinite::Auto) {
    options.non_finite = device.is_cpu() ? NonFinite::Stop : NonFinite::Ignore;
  }
  return options;
}

std::size_t bytes_in(double megabytes) {
  return static_cast<std::size_t>(std::min(megabytes, 1e9) * (1 << 20));
}

NamedTensors checked_parameters(const Group& group, const Model& model, const Call& call) {
  check_same_model(group, model, call);
  for (const auto& [name, tensor] : model.parameters) {
    if (tensor.layout() != at::kStrided || !tensor.is_leaf() || tensor.device() != group.device()) {
      throw Error(concat("parameter ", name, " of the Replica at ", call.place(),
                         " must be a dense leaf tensor on ", group.device()));
    }
  }
  NamedTensors parameters = distinct_parameters(model.parameters);
  broadcast_tensors(group, parameters, 0, call.as("initial weights"));
  broadcast_tensors(group, model.buffers(), 0, call.as("initial buffers"));
  return parameters;
}

}  // namespace

ReplicaState::ReplicaState(Group group, Model model, const ReplicaOptions& options,
                           const Call& call)
    : group_(std::move(group)),
      model_(std::move(model)),
      options_(resolved(options, group_.device())),
      number_(++group_.state().replicas_made),
      gradients_(group_.state(), checked_parameters(group_, model_, call),
                 bytes_in(options_.bucket_mb)),
      order_(group_.state(), gradients_, call),
      reducer_(group_.state(), gradients_),
      shared_generator_(make_cpu_generator(0)),
      loss_scale_(options.loss_scaling ? options.loss_scaling->initial : 1) {
  const std::uint64_t mine = options.seed.value_or(default_generators(at::kCPU)[0].current_seed());
  seed_ = broadcast(group_, mine, 0, call.as("seed")).as<std::int64_t>();
  // Two models with one seed, as in a GAN, must not restart each other's stream.
  for (int index = 0; index < gradients_.count(); ++index) {
    seed_ = mix(stable_hash(gradients_.name(index), seed_), gradients_.parameter(index).numel());
  }
  seed_generators(0);
}

Call ReplicaState::labelled(const Call& call, const char* what) const {
  return call.as(number_ == 1 ? what : concat(what, ", replica ", number_));
}

/// Phase 0 is between steps; from 1 on they are the micro-batches after begin_step().
void ReplicaState::seed_generators(int phase) const {
  const std::uint64_t of_step = mix(seed_, steps_);
  reseed(shared_generator_, of_step);
  for (const at::Generator& generator : default_generators(group_.device())) {
    reseed(generator, mix(mix(of_step, group_.rank()), phase));
  }
}

void ReplicaState::update_loss_scale(bool finite) {
  if (!options_.loss_scaling) return;
  if (!finite) {
    loss_scale_ = std::max(loss_scale_ / 2, 0x1p-64);
    finite_steps_ = 0;
  } else if (++finite_steps_ >= options_.loss_scaling->growth_interval) {
    loss_scale_ = std::min(loss_scale_ * 2, 0x1p64);
    finite_steps_ = 0;
  }
}

void ReplicaState::save(StateWriter& writer) const {
  require_between_steps("saving a checkpoint", {});
  save_model(model_.parameters, model_.buffers(), writer, first_buffer_shapes_);
  writer.value("steps", steps_);
  writer.value("seed", seed_);
  writer.value("buckets", order_.save());
  writer.value("loss_scaling", options_.loss_scaling
                                   ? Dict{{"scale", loss_scale_}, {"finite_steps", finite_steps_}}
                                   : Value());
}

void ReplicaState::load(const StateReader& reader) {
  require_between_steps("resuming", {});
  load_model(model_.parameters, model_.buffers(), reader);
  gradients_.discard();
  steps_ = reader.value("steps").as<std::int64_t>();
  seed_ = reader.value("seed").as<std::int64_t>();
  order_.load(reader.value("buckets"));
  if (const Value scaling = reader.value("loss_scaling");
      options_.loss_scaling && !scaling.is_none()) {
    loss_scale_ = scaling["scale"].as<double>();
    finite_steps_ = scaling["finite_steps"].as<std::int64_t>();
  }
  seed_generators(0);
}

}  // namespace allstep::detail
