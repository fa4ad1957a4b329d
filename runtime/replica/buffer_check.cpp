#include "runtime/replica/buffer_check.h"

#include <allstep/gather.h>

#include <map>

#include "common/text.h"
#include "runtime/base/fingerprint.h"
#include "runtime/comm/comm.h"
#include "runtime/replica/buffer_sync.h"

namespace allstep::detail {

bool can_be_compared(const at::Tensor& buffer) {
  return !buffer.is_quantized() && !buffer.is_mkldnn() && !buffer.is_meta();
}

BufferCheck::BufferCheck(const NamedTensors& buffers) {
  Dict fields;
  for (const auto& [name, buffer] : buffers) {
    if (!can_be_compared(buffer)) continue;
    fields.emplace_back(name, Tuple{describe_buffer(buffer), fingerprint(buffer)});
  }
  fingerprints_ = std::move(fields);
}

std::optional<std::uint64_t> BufferCheck::digest() const {
  return fingerprints_.is_none() ? std::nullopt : std::optional(fingerprint(fingerprints_));
}

void BufferCheck::verify(const Group& group, const Call& call) const {
  const std::vector<Value> all = gather_each(group, fingerprints_, call.as("compare buffers"));
  // By name and shape: the first rank that has such a buffer, and its fingerprint there.
  std::map<std::pair<std::string, std::string>, std::pair<int, std::int64_t>> firsts;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[rank].is_none()) continue;
    for (const auto& [name, entry] : all[rank].as<Dict>()) {
      const auto hash = entry[1].as<std::int64_t>();
      const auto [first_rank, first_hash] =
          firsts.try_emplace({name, entry[0].as<std::string>()}, rank, hash).first->second;
      if (hash == first_hash) continue;
      throw Error(concat(
          "in the step at ", call.place(), ", buffer ", name, " has come to differ between rank ",
          group.state().global_rank(first_rank), " and rank ", group.state().global_rank(rank),
          ": it follows each rank's share, and so is not what one process would have. If it sums "
          "over samples, all_reduce() the increment. If each rank is to keep its own, list it in "
          "the module's _ddp_params_and_buffers_to_ignore, or turn sync_buffers off. If the first "
          "rank's value will do, turn verify_replicas off"));
    }
  }
}

}  // namespace allstep::detail
