#include "runtime/replica/sparse_check.h"

#include <ATen/core/List.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/index.h>

#include <algorithm>
#include <utility>

namespace allstep::detail {
namespace {

constexpr std::int64_t kTableBytesPerStep = std::int64_t{256} << 10;

/// The elements of a dense tensor at a sparse one's indices.
at::Tensor elements_at(const at::Tensor& tensor, const at::Tensor& indices) {
  if (indices.size(0) == 1) return tensor.index_select(0, indices[0]);
  c10::List<std::optional<at::Tensor>> by_dimension;
  for (const at::Tensor& along : indices.unbind()) by_dimension.push_back(along);
  return indices.size(0) == 0 ? tensor : at::index(tensor, by_dimension);
}

}  // namespace

void SparseCheck::start_over() { tables_.clear(); }

void SparseCheck::notice_gradients() {
  for (const int index : order_.layout()->left_out()) {
    const at::Tensor& gradient = parameters_.tensor(index).grad();
    if (!gradient.defined() || !gradient.is_sparse()) continue;
    tables_[index].awaits_update = true;
    tables_[index].used = gradient._indices();
  }
}

// Steps that leave a table alone are usual too: it may be unused, or its gradients accumulate.
bool SparseCheck::has_unusual_writes() {
  bool unusual = false;
  for (const int index : order_.layout()->left_out()) {
    const at::Tensor& tensor = parameters_.tensor(index);
    Table& table = tables_[index];
    const std::int64_t version = tensor.is_inference() ? 0 : tensor._version();
    const std::int64_t writes = version - std::exchange(table.version, version);
    const void* const before = std::exchange(table.address, tensor.const_data_ptr());
    unusual = unusual || before != table.address;
    if (writes == 0 || before == nullptr) continue;
    unusual = unusual || writes != table.usual_writes || !table.awaits_update;
    table.usual_writes = writes;
    table.awaits_update = false;
  }
  return unusual;
}

void SparseCheck::sample_rows(std::vector<Fingerprints>& sample) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> rows;
  for (auto& [index, table] : tables_) {
    if (!table.used.defined()) continue;
    rows.push_back(
        elements_at(parameters_.tensor(index), std::exchange(table.used, {})).contiguous());
  }
  if (!rows.empty()) sample.emplace_back(rows);
}

void SparseCheck::sample_tables(bool whole, std::int64_t turn, int steps,
                                std::vector<Fingerprints>& sample) const {
  std::vector<at::Tensor> tensors;
  std::int64_t bytes = 0;
  for (const int index : order_.layout()->left_out()) {
    bytes += static_cast<std::int64_t>(tensors.emplace_back(parameters_.tensor(index)).nbytes());
  }
  if (tensors.empty()) return;
  const std::int64_t parts = std::max<std::int64_t>(bytes / (kTableBytesPerStep * steps), 1);
  sample.emplace_back(tensors, whole ? Window() : Window{turn, parts});
}

}  // namespace allstep::detail
