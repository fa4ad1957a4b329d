#include "runtime/api/tracked_states.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <allstep/gather.h>

#include <mutex>
#include <numeric>

#include "common/text.h"
#include "runtime/base/generators.h"
#include "runtime/comm/comm.h"
#include "runtime/data/samplers_in_use.h"
#include "runtime/data/shares.h"

namespace allstep::detail {
namespace {

/// Stored in the order of the global batch.
class PerSample : public Stateful {
 public:
  PerSample(Group group, at::Tensor& state, std::int64_t dim)
      : group_(std::move(group)), state_(state), dim_(dim) {
    SamplersInUse::of(group_.state()).require_fixed_shares();
  }

  StateDict state_dict(Scope scope) override {
    if (scope != Scope::Checkpoint) return {.fields = {{"share", state_, Placement::PerRank}}};
    Comm& group = group_.state();
    std::vector<std::int64_t> counts(group_.size());
    counts[group_.rank()] = state_.defined() ? state_.size(dim_) : 0;
    counts = group.reduce(std::move(counts), ReduceOp::Sum, "state per sample");
    // Throws now what a resume would.
    SamplersInUse::of(group).fixed_counts(std::reduce(counts.begin(), counts.end()), group_.size());
    const std::vector<std::int64_t> positions = positions_by_turns(counts, group_.rank());
    return {.fields = {{"batch", gather(group_, state_, {.dim = dim_, .indices = positions},
                                        "state per sample")}}};
  }

  void load_state_dict(const StateSource& source, Scope scope) override {
    take_share(scope == Scope::Checkpoint ? source.get("batch")
                                          : join_shares(source.of_all_ranks("share")));
  }

 private:
  Value join_shares(const std::vector<Value>& of_ranks) const {
    std::vector<at::Tensor> shares;
    std::vector<std::int64_t> counts;
    counts.reserve(of_ranks.size());
    for (const Value& part : of_ranks) {
      counts.push_back(part.is_none() ? 0 : shares.emplace_back(part.as<at::Tensor>()).size(dim_));
    }
    std::vector<at::Tensor> positions;
    positions.reserve(counts.size());
    for (int rank = 0; rank < std::ssize(counts); ++rank) {
      positions.push_back(at::tensor(positions_by_turns(counts, rank), at::kLong));
    }
    if (shares.empty()) return {};
    return at::cat(shares, dim_).index_select(dim_, at::cat(positions).argsort());
  }

  void take_share(const Value& batch) {
    if (batch.is_none()) return state_.reset();
    const at::Device device = state_.defined() ? state_.device() : group_.device();
    const auto& whole = batch.as<at::Tensor>();
    const auto counts =
        SamplersInUse::of(group_.state()).fixed_counts(whole.size(dim_), group_.size());
    const at::Tensor positions = at::tensor(positions_by_turns(counts, group_.rank()), at::kLong);
    state_ = whole.index_select(dim_, positions).to(device);
  }

  Group group_;
  at::Tensor& state_;
  std::int64_t dim_;
};

class Random : public Stateful {
 public:
  explicit Random(Group group) : group_(std::move(group)) {}

  StateDict state_dict(Scope /*scope*/) override {
    StateDict state{.fields = {{"job", job()}}};
    for (at::Generator& generator : default_generators(group_.device())) {
      const std::lock_guard lock(generator.mutex());
      const at::Tensor own = generator.get_state();
      state.tensors.push_back(
          {name_of(generator), own, Placement::Sharded, {own.sizes().vec(), own.strides().vec()}});
    }
    return state;
  }

  void load_state_dict(const StateSource& source, Scope /*scope*/) override {
    if (source.get("job").as<std::string>() != job()) return;
    for (at::Generator& generator : default_generators(group_.device())) {
      const std::lock_guard lock(generator.mutex());
      const at::Tensor state = source.tensor(name_of(generator));
      // Another LibTorch may have another layout; a replica's seed then stands.
      if (state.sizes() == generator.get_state().sizes()) generator.set_state(state.clone());
    }
  }

 private:
  std::string job() const { return concat(group_.size(), " x ", group_.device().type()); }
  std::string name_of(const at::Generator& generator) const {
    return concat(generator.device().type(), '/', group_.rank());
  }

  Group group_;
};

}  // namespace

std::unique_ptr<Stateful> per_sample_state(Group group, at::Tensor& state, std::int64_t dim) {
  return std::make_unique<PerSample>(std::move(group), state, dim);
}

std::unique_ptr<Stateful> random_state(Group group) {
  return std::make_unique<Random>(std::move(group));
}

}  // namespace allstep::detail
