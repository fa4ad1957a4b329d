#include <ATen/ops/full.h>
#include <allstep/metrics.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/answered.h"
#include "runtime/objects/results.h"

namespace allstep {
namespace {

void check_weight(const std::string& name, double weight) {
  if (weight >= 0 && std::isfinite(weight)) return;
  throw Error(detail::concat("the weight of metric ", name,
                             " must be finite and not negative, not ", weight));
}

}  // namespace

void Metrics::add(const std::string& name, double mean, double weight) {
  check_weight(name, weight);
  if (sums_.empty()) generation_ = group_.state().connection.generation;
  Sum& sum = sums_[name];
  if (weight == 0) return;
  sum.total += mean * weight;
  sum.weight += weight;
}

void Metrics::add(const std::string& name, const at::Tensor& mean, double weight) {
  if (weight == 0) return add(name, 0.0, 0);
  if (!mean.defined() || mean.numel() != 1) {
    throw Error(detail::concat("metric ", name, " needs a mean with one element"));
  }
  if (mean.is_cpu()) return add(name, mean.item<double>(), weight);
  add(name, 0.0, weight);
  at::Tensor& total = sums_[name].on_device;
  if (!total.defined()) {
    // One made in inference mode could not be added to outside it.
    const c10::InferenceMode ordinary(false);
    // Going on from the host's sum keeps the order of additions across a resume.
    total = at::full({}, std::exchange(sums_[name].total, 0), mean.options().dtype(at::kDouble));
  }
  total.add_(mean.detach().reshape({}), weight);
}

Dict Metrics::own_sums() const {
  Dict mine;
  for (const auto& [name, sum] : sums_) {
    const double on_device = sum.on_device.defined() ? sum.on_device.item<double>() : 0;
    mine.emplace_back(name, List{sum.total + on_device, sum.weight});
  }
  return mine;
}

std::vector<Value> Metrics::sums_of_all_ranks(const Call& call) const {
  return detail::gather_results(group_, detail::Outline::of(own_sums()), std::nullopt,
                                call.label.empty() ? call.as("metrics") : call)
      .values;
}

void Metrics::add_sums(const Value& sums) {
  for (const auto& [name, sum] : sums.as<Dict>()) {
    sums_[name].total += sum[0].as<double>();
    sums_[name].weight += sum[1].as<double>();
  }
}

std::map<std::string, Metrics::Mean> Metrics::compute(const Call& call) const {
  if (!sums_.empty() && generation_ != group_.state().connection.generation) {
    throw Error(
        detail::concat("the Metrics at ", call.place(),
                       " has sums from before the ranks changed, so samples would be missing "
                       "or counted twice: track it, or reset() it before each use"));
  }
  const detail::Answers::Question question(group_.state(), "metrics", call);
  Metrics all(group_);
  for (const Value& sums : settled_for_ranks(question, sums_of_all_ranks(call))) all.add_sums(sums);
  std::map<std::string, Mean> means;
  for (const auto& [name, sum] : all.sums_) {
    means[name] = {sum.weight > 0 ? sum.total / sum.weight : NAN, sum.weight};
  }
  return means;
}

void Metrics::reset() {
  sums_.clear();
  ++resets_;
}

// Each rank's sums are kept apart, so that a resumed job adds them up in the same order.
detail::StateDict Metrics::state_dict(detail::Scope scope) {
  using detail::Placement;
  if (scope == detail::Scope::Checkpoint) {
    const std::vector<Value> sums = sums_of_all_ranks({});
    return {.fields = {{"sums", List(sums.begin(), sums.end())}}};
  }
  for (auto& [name, sum] : sums_) {
    // Taken to the host, a sum need not be waited for again.
    if (sum.on_device.defined()) sum.total += std::exchange(sum.on_device, {}).item<double>();
  }
  return {.fields = {{"sums", own_sums(), Placement::PerRank},
                     {"resets", resets_, Placement::PerRank}}};
}

void Metrics::load_state_dict(const detail::StateSource& source, detail::Scope scope) {
  reset();
  generation_ = group_.state().connection.generation;
  std::vector<Value> sums;
  if (scope == detail::Scope::Checkpoint) {
    sums = source.get("sums").as<List>();
  } else {
    // A dead rank's sums may be from before a reset() that the others have made.
    sums = source.of_all_ranks("sums");
    std::vector<std::int64_t> resets;
    for (const Value& count : source.of_all_ranks("resets"))
      resets.push_back(count.as<std::int64_t>());
    resets_ = resets.empty() ? 0 : std::ranges::max(resets);
    for (std::size_t rank = 0; rank < sums.size(); ++rank) {
      if (resets[rank] < resets_) sums[rank] = Dict();
    }
  }
  for (std::size_t rank = group_.rank(); rank < sums.size(); rank += group_.size()) {
    add_sums(sums[rank]);
  }
}

}  // namespace allstep
