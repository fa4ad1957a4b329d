#include "runtime/replica/external_gradients.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <allstep/gather.h>

#include <algorithm>
#include <unordered_set>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/base/freed_tensors.h"
#include "runtime/kernels/fingerprints.h"
#include "runtime/objects/difference.h"

namespace allstep::detail {
namespace {

/// Adding 0 takes the sign off a zero.
at::Tensor comparable(const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  return tensor.to_dense().add(0).contiguous();
}

}  // namespace

void ExternalGradients::add(const std::vector<GradState>& grads) {
  ExternalGrads external_grads;
  for (int index = 0; index < std::ssize(grads); ++index) {
    if (grads[index].in_bucket) kept_.push_back(index);
    if (grads[index].external_grad.defined())
      external_grads.emplace_back(index, grads[index].external_grad);
  }
  add(external_grads);
}

void ExternalGradients::add(const ExternalGrads& external_grads) {
  if (external_grads.empty()) return;
  std::vector<at::Tensor> tensors;
  for (const auto& [index, tensor] : external_grads) {
    const at::Tensor entries = tensor.is_sparse() ? tensor.detach().coalesce() : at::Tensor();
    tensors.push_back(comparable(entries.defined() ? entries._values() : tensor));
    tensors.push_back(entries.defined() ? entries._indices().contiguous() : at::empty({0}));
  }
  const std::vector<std::uint64_t> hashes = Fingerprints(tensors).each();
  for (std::size_t place = 0; place < external_grads.size(); ++place) {
    const std::uint64_t of_values = hashes[2 * place];
    if (of_values == 0) continue;
    fingerprints_[external_grads[place].first] += mix(of_values, hashes[2 * place + 1]);
  }
}

std::uint64_t ExternalGradients::digest() const {
  std::uint64_t digest = 0;
  for (const int index : kept_) digest = mix(digest, index);
  for (const auto& [index, hash] : fingerprints_) digest = mix(mix(digest, index), hash);
  return digest;
}

void ExternalGradients::require_agreement(const Group& group, const Parameters& parameters,
                                          bool count, const Call& call) const {
  Dict fingerprints;
  Dict kept;
  for (const auto& [index, hash] : fingerprints_) {
    fingerprints.emplace_back(parameters.name(index), hash);
  }
  for (const int index : kept_) kept.emplace_back(parameters.name(index), 1);
  const auto require_equal = [&](const Dict& mine, const char* cause) {
    const auto difference =
        compare_ranks(group, count ? mine : Value(), call.as("compare gradients"));
    if (!difference) return;
    throw Error(concat("at ", call.place(), ", the gradient of ", difference->key,
                       " differs between rank ", difference->sides[0].global_ranks[0], " and rank ",
                       difference->sides[1].global_ranks[0], ": ", cause));
  };
  require_equal(fingerprints,
                "each has put something of its own there, by a plain backward() or by hand. Give a "
                "loss on a rank's own samples to the replica's backward(), with begin_step() if "
                "there are several, and zero what a local pass leaves");
  require_equal(kept,
                "only one of them has cleared or replaced it. Call zero_grad() on all ranks alike");
}

void ExternalParameters::note(const std::vector<at::Tensor>& leaves, const Parameters& parameters) {
  leaves_.remove_if([](const Leaf& leaf) { return leaf.tensor.expired(); });
  std::unordered_set<const void*> known;
  for (const Leaf& leaf : leaves_) known.insert(leaf.tensor._unsafe_get_target());
  for (const at::Tensor& leaf : leaves) {
    if (parameters.find(leaf) || leaf.layout() != at::kStrided || leaf.is_nested()) continue;
    if (is_freed(leaf) || leaf.unsafeGetTensorImpl()->is_python_dispatch()) continue;
    noted_ = true;
    if (known.contains(leaf.unsafeGetTensorImpl())) continue;
    leaves_.push_back(
        {decltype(Leaf::tensor)(leaf.getIntrusivePtr()), Fingerprints({comparable(leaf)})});
  }
}

bool ExternalParameters::needs_check(const Model& model) {
  return std::exchange(noted_, false) && std::ranges::any_of(leaves_, [&](const Leaf& leaf) {
           const at::Tensor tensor(leaf.tensor.lock());
           return tensor.defined() && model.is_trained(tensor);
         });
}

// Ranks may have met different leaves, in any order. So one is at fault only where two ranks have
// as many of its shape, and not the same ones.
void ExternalParameters::check(const Group& group, const Model& model, const Parameters& parameters,
                               const Call& call) {
  std::map<std::string, std::uint64_t> sums;
  std::map<std::string, int> counts;
  for (Leaf& leaf : leaves_) {
    const at::Tensor tensor(leaf.tensor.lock());
    if (!tensor.defined() || parameters.find(tensor) || !model.is_trained(tensor)) continue;
    if (is_freed(tensor)) continue;
    const std::uint64_t now = Fingerprints({comparable(tensor)}).of_all();
    if (now == leaf.first_seen.of_all()) continue;
    const std::string shape = concat(tensor.sizes());
    sums[shape] += now;
    ++counts[shape];
  }
  Dict mine;
  for (const auto& [shape, sum] : sums) mine.emplace_back(shape, Tuple{counts[shape], sum});
  const std::vector<Value> all = gather_each(group, mine, call.as("compare other parameters"));
  std::map<std::pair<std::string, std::int64_t>, std::pair<int, std::int64_t>> firsts;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const auto& [shape, entry] : all[rank].as<Dict>()) {
      const std::int64_t sum = entry[1].as<std::int64_t>();
      const auto [first, unused] =
          firsts.try_emplace({shape, entry[0].as<std::int64_t>()}, rank, sum);
      if (first->second.second == sum) continue;
      throw Error(concat(
          "the loss at ", call.place(), " trains a tensor of shape ", shape,
          " that is no parameter of this Replica, so its gradient was not reduced, and it now "
          "differs between rank ",
          group.state().global_rank(first->second.first), " and rank ",
          group.state().global_rank(rank),
          ". Put all that one loss trains into the replica's module, a loss's own parameters too. "
          "If the ranks are meant to differ, turn verify_replicas off"));
    }
  }
}

}  // namespace allstep::detail
