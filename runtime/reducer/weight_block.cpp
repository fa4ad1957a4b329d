#include "runtime/reducer/weight_block.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/base/free_pages.h"

namespace allstep::detail {
namespace {

void release_place(void* place) { delete static_cast<at::Tensor*>(place); }

/// Whether other tensors, NumPy or another process may point at a parameter's memory. The weights
/// of a cuDNN RNN share one storage, and so stay in cuDNN's packing.
bool shares_memory(const at::Tensor& parameter) {
  const c10::Storage& storage = parameter.storage();
  const bool in_python = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  if (!storage.resizable() || storage.use_count() != (in_python ? 2U : 1U)) return true;
  // CUDA's IPC leaves a storage resizable, but gives it a context of its own.
  const at::DataPtr& data = storage.data_ptr();
  return !parameter.is_cpu() && data.get_context() != data.get() &&
         data.get_deleter() != release_place;
}

}  // namespace

WeightBlock::WeightBlock(Comm& group, std::shared_ptr<const Layout> layout, const Call& call)
    : group_(group), block_(group, std::move(layout), call) {}

bool WeightBlock::holds(const at::Tensor& parameter, int index) const {
  return parameter.const_data_ptr() == block_.address(index) &&
         parameter.strides() == block_.layout().shape(index).strides;
}

bool WeightBlock::can_move(const at::Tensor& parameter) {
  return !graphs_seen_ && parameter.device() == block_.device() && !shares_memory(parameter);
}

void WeightBlock::move(const at::Tensor& parameter, int index) {
  const at::Tensor place = block_.new_view(index);
  c10::StorageImpl& storage = *place.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(
      {block_.address(index), new at::Tensor(block_.view(index)), release_place, block_.device()});
  storage.set_allocator(parameter.storage().allocator());
  storage.set_resizable(true);
  place.copy_(parameter);
  if (!parameter.is_cpu()) {
    const c10::impl::VirtualGuardImpl device(block_.device().type());
    device.recordDataPtrOnStream(parameter.storage().data_ptr(), device.getStream(block_.device()));
  }
  parameter.set_data(place);
  storages_[index] = place.storage().getWeakStorageImpl();
}

// A parameter that has lost its bucket would keep the whole of an earlier block alive.
void WeightBlock::move_out(const at::Tensor& parameter) {
  if (parameter.storage().data_ptr().get_deleter() != release_place || !can_move(parameter)) return;
  graphs_seen_ = group_.stream_sync().has_graphs();
  if (!graphs_seen_) parameter.set_data(parameter.detach().clone());
}

std::vector<int> WeightBlock::move_in(const Parameters& parameters) {
  const at::NoGradGuard no_grad;
  storages_.resize(parameters.count(),
                   c10::weak_intrusive_ptr(c10::intrusive_ptr<c10::StorageImpl>()));
  for (const int index : block_.layout().left_out()) move_out(parameters.tensor(index));
  std::vector<int> movable;
  std::vector<int> outside;
  for (int index = 0; index < parameters.count(); ++index) {
    const at::Tensor& parameter = parameters.tensor(index);
    if (!block_.layout().has(index) || holds(parameter, index)) continue;
    if (const auto left_behind = storages_[index].lock()) give_own_memory(*left_behind);
    storages_[index].reset();
    // One that was replaced has no gradient.
    if (parameter.sizes() != block_.layout().shape(index).sizes) continue;
    (parameters.is_unchanged(index) && can_move(parameter) ? movable : outside).push_back(index);
  }
  // A captured graph has bare addresses, and nothing tells which. Asking for graphs is slow.
  if (!movable.empty()) graphs_seen_ = group_.stream_sync().has_graphs();
  for (const int index : movable) {
    graphs_seen_ ? outside.push_back(index) : move(parameters.tensor(index), index);
  }
  if (!movable.empty() && block_.device().is_cpu()) return_free_pages();
  return outside;
}

void WeightBlock::copy_in(const Parameters& parameters, const std::vector<int>& indices) const {
  std::vector<at::Tensor> inside;
  std::vector<at::Tensor> outside;
  for (const int index : indices) {
    const at::Tensor& parameter = parameters.tensor(index);
    if (parameter.strides() != block_.layout().shape(index).strides) {
      block_.view(index).copy_(parameter);
      continue;
    }
    const Slice own = block_.layout().slice_of(index, group_.host().rank());
    if (own.count == 0) continue;
    inside.push_back(block_.elements(index, own));
    outside.push_back(
        parameter.as_strided({own.count}, {1}, parameter.storage_offset() + own.begin));
  }
  if (!inside.empty()) at::_foreach_copy_(inside, outside);
}

void WeightBlock::copy_out(const Parameters& parameters, const std::vector<int>& indices) const {
  std::vector<at::Tensor> inside;
  std::vector<at::Tensor> outside;
  for (const int index : indices) {
    if (holds(parameters.tensor(index), index)) continue;
    inside.push_back(block_.view(index));
    outside.push_back(parameters.tensor(index));
  }
  if (!inside.empty()) at::_foreach_copy_(outside, inside);
}

void give_own_memory(c10::StorageImpl& storage) {
  const auto old = std::make_shared<at::DataPtr>(storage.set_data_ptr({}));
  const at::Tensor copy = at::for_blob(old->get(), {static_cast<std::int64_t>(storage.nbytes())})
                              .options(at::dtype(at::kByte).device(old->device()))
                              .target_device(old->device())
                              .make_tensor()
                              .clone();
  // A NumPy array may still point at the old memory.
  storage.set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
      copy.data_ptr(), [copy, old](void* /*data*/) {}, copy.device()));
}

}  // namespace allstep::detail
