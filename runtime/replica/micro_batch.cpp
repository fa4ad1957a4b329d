#include "runtime/replica/micro_batch.h"

#include "common/hash.h"

namespace allstep::detail {

MicroBatch micro_batch_of(const at::Tensor& loss) {
  return loss.defined() ? MicroBatch{.losses = {{loss}}} : MicroBatch();
}

MicroBatch micro_batch_of(const std::vector<Term>& terms) {
  MicroBatch micro_batch;
  for (const auto& [loss, weight] : terms) {
    micro_batch.losses.push_back({loss, weight, std::ssize(micro_batch.losses)});
  }
  return micro_batch;
}

MicroBatch micro_batch_of(const NamedTensors& losses) {
  MicroBatch micro_batch{.is_named = true};
  for (const auto& [name, loss] : losses) {
    micro_batch.losses.push_back({loss, std::nullopt, label_of(name)});
  }
  return micro_batch;
}

std::int64_t label_of(std::string_view name) {
  return static_cast<std::int64_t>(stable_hash(name));
}

}  // namespace allstep::detail
