#include "runtime/replica/step_buffers.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "runtime/base/fingerprint.h"
#include "runtime/nn/batch_norm.h"
#include "runtime/replica/buffer_check.h"
#include "runtime/replica/model_state.h"

namespace allstep::detail {
namespace {

bool is_statistic(const std::string& name, const at::Tensor& buffer) {
  return is_running_statistic(name) && buffer.layout() == at::kStrided && buffer.is_contiguous();
}

/// Flat views, by their type.
std::map<at::ScalarType, std::vector<at::Tensor>> statistics_among(const NamedTensors& buffers) {
  std::map<at::ScalarType, std::vector<at::Tensor>> views;
  for (const auto& [name, buffer] : buffers) {
    if (is_statistic(name, buffer)) views[buffer.scalar_type()].push_back(buffer.detach().view(-1));
  }
  return views;
}

void spread_over(const std::vector<at::Tensor>& views, const at::Tensor& flat) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(views.size());
  for (const at::Tensor& view : views) sizes.push_back(view.numel());
  at::_foreach_copy_(views, flat.split_with_sizes(sizes));
}

}  // namespace

StepBuffers::StepBuffers(const Model& model) : model_(model) {
  const NamedTensors buffers = model.buffers();
  for (const auto& [name, buffer] : buffers) {
    if (!is_statistic(name, buffer)) others_.emplace(name, buffer.detach().clone());
  }
  for (const auto& [type, views] : statistics_among(buffers)) {
    const at::Tensor start = at::cat(views);
    statistics_[type] = {start, at::zeros_like(start, at::kDouble)};
  }
}

// Forward may have replaced a buffer, so they are listed again each time.
void StepBuffers::restore() const {
  if (others_.empty() && statistics_.empty()) return;
  const NamedTensors buffers = model_.buffers();
  for (const auto& [name, buffer] : buffers) {
    if (others_.contains(name)) assign_tensor(buffer, others_.at(name));
  }
  for (const auto& [type, views] : statistics_among(buffers)) {
    spread_over(views, statistics_.at(type).start);
  }
}

void StepBuffers::start_over() {
  restore();
  samples_ = 0;
  for (auto& [type, own] : statistics_) own.moves.zero_();
}

void StepBuffers::add_statistics(std::int64_t samples) {
  samples_ += samples;
  if (statistics_.empty()) return;
  for (const auto& [type, views] : statistics_among(model_.buffers())) {
    const Statistics& own = statistics_.at(type);
    own.moves.add_(at::cat(views).to(at::kDouble).sub_(own.start), samples);
  }
}

void StepBuffers::merge_statistics(const Group& group, const Call& call) {
  if (statistics_.empty()) return;
  std::vector<at::Tensor> parts{statistics_.begin()->second.moves.new_full({1}, samples_)};
  for (const auto& [type, own] : statistics_) parts.push_back(own.moves);
  const at::Tensor sums = at::cat(parts);
  if (group.size() > 1) group.all_reduce(sums, ReduceOp::Sum, call);
  const at::Tensor samples = sums[0].clamp_min(1);
  std::int64_t offset = 1;
  for (const auto& [type, views] : statistics_among(model_.buffers())) {
    const at::Tensor& start = statistics_.at(type).start;
    const at::Tensor move = sums.narrow(0, offset, start.numel()).div(samples);
    // A layer counts the batch if any micro-batch has reached it.
    if (!start.is_floating_point()) move.ceil_();
    spread_over(views, move.add_(start).to(type));
    offset += start.numel();
  }
}

BufferFingerprints fingerprints_of(const NamedTensors& buffers) {
  BufferFingerprints fingerprints;
  for (const auto& [name, buffer] : buffers) {
    if (can_be_compared(buffer)) fingerprints.emplace(name, fingerprint(buffer));
  }
  return fingerprints;
}

std::optional<std::string> changed_buffer(const BufferFingerprints& one,
                                          const BufferFingerprints& other) {
  for (const auto& [name, value] : one) {
    if (other.contains(name) && other.at(name) != value) return name;
  }
  return std::nullopt;
}

}  // namespace allstep::detail
