#include "runtime/data/batching.h"

#include <cmath>
#include <numeric>

#include "common/text.h"

namespace allstep::detail {
namespace {

bool is_amount(double amount) { return amount >= 0 && std::isfinite(amount); }

void check_shares(const std::vector<double>& shares) {
  if (shares.empty()) return;
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  if (!std::ranges::all_of(shares, is_amount) || total == 0 || !is_amount(total)) {
    throw Error(
        concat("shares must be finite, not negative and not all 0, but are ", join(shares)));
  }
}

/// A copy, in float32 on the CPU.
at::Tensor checked_costs(const at::Tensor& given, std::int64_t size) {
  if (!given.defined()) return {};
  if (given.dim() != 1 || given.numel() != size) {
    throw Error(concat("costs needs a number for each of the ", size, " samples, but has shape ",
                       given.sizes()));
  }
  at::Tensor costs = given.detach().to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true,
                                       at::MemoryFormat::Contiguous);
  const auto* first = costs.const_data_ptr<float>();
  if (const auto* bad = std::find_if_not(first, first + size, is_amount); bad != first + size) {
    throw Error(concat("costs must be finite and not negative, but that of sample ", bad - first,
                       " is ", *bad));
  }
  return costs;
}

}  // namespace

Dict Batching::settings(std::uint64_t seed) const {
  const auto number = [](bool flag) { return flag ? 1 : 0; };
  return {{"size", size},
          {"batch_size", options.batch_size},
          {"shuffle", number(options.shuffle)},
          {"seed", seed},
          {"drop_last", number(options.drop_last)},
          {"min_batch", options.min_batch}};
}

Batching make_batching(std::int64_t size, SamplerOptions options) {
  if (size < 0) throw Error(concat("a data set cannot have ", size, " samples"));
  if (options.batch_size < 1) {
    throw Error(concat("batch_size must be at least 1, not ", options.batch_size));
  }
  if (options.min_batch < 1 || options.min_batch > options.batch_size) {
    throw Error(concat("min_batch must be between 1 and the batch size of ", options.batch_size,
                       ", not ", options.min_batch));
  }
  check_shares(options.shares);
  std::int64_t steps = size / options.batch_size;
  const std::int64_t rest = options.drop_last ? 0 : size % options.batch_size;
  if (rest >= options.min_batch || (rest > 0 && steps == 0)) ++steps;
  options.costs = checked_costs(options.costs, size);
  return {size, std::move(options), steps};
}

}  // namespace allstep::detail
