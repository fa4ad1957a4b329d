#include "runtime/reducer/spills.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/reducer/sparse_sum.h"

namespace allstep::detail {
namespace {

/// What the ranks tell each other of a spilled parameter, by its highest value. The number of each
/// rank's entries comes last.
enum SpillFact : std::uint8_t { IsDense, HasDenseSpill, SparseDims, DenseDims, FirstEntries };

}  // namespace

Error Spills::unlike_dimensions(int parameter) const {
  return Error(concat("the sparse gradients of ", parameters_.name(parameter),
                      " have different numbers of sparse dimensions, so they cannot be added: let "
                      "one of its uses give a dense gradient"));
}

void Spills::keep_dense(int parameter) {
  const Shape& shape = parameters_.shapes()[parameter];
  if (at::Tensor& sum = spills_[parameter].dense; !sum.defined()) {
    sum = at::empty_strided(shape.sizes, shape.strides, at::dtype(shape.type).device(device_))
              .zero_();
  }
}

void Spills::add_dense(int parameter, const at::Tensor& gradient, const Factor& scale) {
  keep_dense(parameter);
  store_alone({gradient, spills_[parameter].dense, /*add=*/true}, scale);
}

void Spills::add_sparse(int parameter, const at::Tensor& gradient, const Factor& scale) {
  if (gradient._nnz() == 0) return;
  std::vector<at::Tensor>& pieces = spills_[parameter].pieces;
  if (!pieces.empty() && pieces[0].sparse_dim() != gradient.sparse_dim()) {
    throw unlike_dimensions(parameter);
  }
  // The indices are the program's own tensor, which it may refill for the next micro-batch.
  const at::Tensor values = pieces.emplace_back(gradient.detach().clone())._values();
  if (scale.on_host != 1) values.mul_(scale.on_host);
  if (scale.on_device.defined()) values.mul_(unrounded(scale.on_device, values));
}

std::vector<std::pair<int, at::Tensor>> Spills::finish() {
  std::vector<std::pair<int, at::Tensor>> values;
  for (auto& [parameter, spill] : spills_) {
    if (spill.dense.defined()) values.emplace_back(parameter, spill.dense);
    if (spill.pieces.empty()) continue;
    spill.sparse = sum_sparse(spill.pieces);
    values.emplace_back(parameter, spill.sparse._values());
  }
  return values;
}

std::vector<Spills::Sum> Spills::all_reduce(const Group& group, const std::vector<int>& spilled,
                                            const std::vector<bool>& is_dense, const Call& call) {
  const std::size_t width = FirstEntries + group.size();
  std::vector<std::int64_t> all_facts(spilled.size() * width);
  const auto facts_of = [&](std::size_t place) {
    return std::span(all_facts).subspan(place * width, width);
  };
  for (std::size_t place = 0; place < spilled.size(); ++place) {
    const Spill& own = spills_[spilled[place]];
    const std::span facts = facts_of(place);
    facts[IsDense] = is_dense[spilled[place]];
    facts[HasDenseSpill] = own.dense.defined();
    if (!own.sparse.defined()) continue;
    facts[SparseDims] = own.sparse.sparse_dim();
    facts[DenseDims] = own.sparse.dense_dim();
    facts[FirstEntries + group.rank()] = own.sparse._nnz();
  }
  all_facts = group.state().reduce(std::move(all_facts), ReduceOp::Max, call);

  std::vector<Sum> sums(spilled.size());
  std::vector<SparsePart> parts;
  std::vector<Sum*> sparse_sums;
  for (std::size_t place = 0; place < spilled.size(); ++place) {
    const Spill& own = spills_[spilled[place]];
    const Shape& shape = parameters_.shapes()[spilled[place]];
    const std::span facts = facts_of(place);
    const std::int64_t dims = facts[SparseDims] + facts[DenseDims];
    if (dims > std::ssize(shape.sizes)) throw unlike_dimensions(spilled[place]);
    Sum& sum = sums[place];
    sum.is_dense = facts[IsDense] != 0;
    if (facts[HasDenseSpill] != 0) {
      keep_dense(spilled[place]);
      sum.dense = own.dense;
      group.all_reduce(sum.dense, ReduceOp::Sum, call);
    }
    const std::span entries = facts.subspan(FirstEntries);
    const bool has_entries = std::ranges::max(entries) > 0;
    if (sum.is_dense && !has_entries) continue;
    // A gradient without entries is one of rows, as an embedding's is.
    const std::int64_t of_rows = shape.sizes.empty() ? 0 : 1;
    parts.push_back({own.sparse, &shape, has_entries ? facts[SparseDims] : of_rows, entries});
    sparse_sums.push_back(&sum);
  }
  if (parts.empty()) return sums;
  const std::vector<at::Tensor> gathered = all_reduce_sparse(group, parts, call);
  for (std::size_t part = 0; part < parts.size(); ++part)
    sparse_sums[part]->sparse = gathered[part];
  return sums;
}

}  // namespace allstep::detail
