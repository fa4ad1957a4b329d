#include "runtime/reducer/exposure.h"

#include <algorithm>
#include <utility>

#include "collectives/diagnosis.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

constexpr double kMuchOfBackward = 0.1;
/// A device cannot be timed without waiting for it, so there the size decides.
constexpr std::size_t kMuchOnADevice = std::size_t{64} << 20;

}  // namespace

void ExposureWatch::look(const GroupState& group, const Exchange& exchange,
                         const std::vector<SeededLoss>& losses) {
  const int ranks = group.host().size();
  const bool has_link = group.host_computes() ? group.connection.local_size < ranks : ranks > 1;
  if (warned_ || !has_link || group.host().rank() != 0) return;
  const std::size_t bytes = largest_compiled_delivery(losses);
  std::size_t largest_bucket = 0;
  for (const Layout::Bucket& bucket : exchange.layout().buckets()) {
    largest_bucket = std::max(largest_bucket, bucket.bytes());
  }
  if (2 * bytes > exchange.layout().bytes() && bytes > 2 * largest_bucket) {
    suspicion_ = {bytes, group.seconds_waited, {}};
  }
}

void ExposureWatch::judge(const GroupState& group, const Call& call) {
  const std::optional<Suspicion> suspicion = std::exchange(suspicion_, std::nullopt);
  if (!suspicion) return;
  const double waited = group.seconds_waited - suspicion->seconds_waited;
  warned_ = group.host_computes()
                ? waited > kMuchOfBackward * suspicion->since_backward_began.waited().count()
                : suspicion->bytes >= kMuchOnADevice;
  if (!warned_) return;
  warn(concat(
      "in the step at ", call.place(), ", torch.compile delivers ", suspicion->bytes >> 20,
      " MiB of gradients at the end of backward, so their way to the other ranks cannot "
      "hide behind it: call what replica.compile() returns, in place of torch.compile(model)"));
}

}  // namespace allstep::detail
