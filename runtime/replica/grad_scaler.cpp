#include "runtime/replica/grad_scaler.h"

#include <ATen/ops/_amp_update_scale.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>

#include <algorithm>
#include <cmath>

#include "collectives/diagnosis.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

constexpr double kLargestScale = 0x1p64;

NonFinite policy_of(const ReplicaOptions& options) {
  if (!options.loss_scaling) {
    return options.non_finite == NonFinite::Auto ? NonFinite::Stop : options.non_finite;
  }
  const auto [initial, growth_interval] = *options.loss_scaling;
  if (!(initial > 0 && std::isfinite(initial)) || growth_interval < 1) {
    throw Error("the initial loss scale and its growth interval must be positive");
  }
  if (options.non_finite != NonFinite::Auto && options.non_finite != NonFinite::Skip) {
    throw Error("loss scaling finds its scale by overflowing, so non_finite must be auto or skip");
  }
  return NonFinite::Skip;
}

}  // namespace

GradScaler::GradScaler(const Group& group, const ReplicaOptions& options)
    : group_(group),
      policy_(policy_of(options)),
      scaling_(options.loss_scaling),
      loss_scale_(scaling_ ? scaling_->initial : 1) {
  on_reconfigure();
}

std::string GradScaler::fault_in_unread_steps() {
  if (policy_ != NonFinite::Stop) return "";
  last_ranks_.clear();
  try {
    catch_up();
  } catch (const std::exception& error) {
    std::string message = concat("the last steps cannot be trusted: ", error.what());
    if (!last_ranks_.empty()) return message;
    warn(message);  // A failure of the group has its own ways to end the job.
  }
  return "";
}

void GradScaler::on_reconfigure() {
  unread_.clear();
  found_inf_.reset();
  send_scale_to_device();
}

void GradScaler::send_scale_to_device() {
  if (!scaling_ || group_.device().is_cpu()) return;
  const at::TensorOptions there = at::device(group_.device());
  device_scale_ = at::full({}, std::min(loss_scale_, kLargestScale), there.dtype(at::kFloat));
  device_inverse_ = device_scale_.reciprocal();
  device_finite_steps_ = at::full({}, finite_steps_, there.dtype(at::kInt));
}

at::Tensor GradScaler::copy_of_scale() const {
  if (device_scale_.defined()) return device_scale_.clone();
  return scaling_ ? at::full({}, loss_scale_, at::kFloat) : at::Tensor();
}

Factor GradScaler::scale() const {
  return device_scale_.defined() ? Factor{1, device_scale_} : Factor{loss_scale_};
}

Factor GradScaler::inverse_scale() const {
  return device_scale_.defined() ? Factor{1, device_inverse_} : Factor{1 / loss_scale_};
}

void GradScaler::record(const Step& step, std::vector<int> ranks, const std::string& parameter) {
  last_ranks_ = std::move(ranks);
  if (!last_ranks_.empty() && policy_ == NonFinite::Stop) {
    unread_.clear();  // One error is enough for the steps that were queued behind this one.
    const std::vector<int> ids = group_.state().global_ranks(last_ranks_);
    const std::string message = concat("step ", step.number, " at ", step.call.place(),
                                       " has a gradient that is not finite on ", name_ranks(ids),
                                       parameter.empty() ? "" : ", first in ", parameter);
    if (last_ranks_[0] == group_.rank()) throw Error(message);
    group_.state().blame(ids[0]);
    throw PeerError(ids[0], message);
  }
  skipped_steps_ += last_ranks_.empty() ? 0 : 1;
  if (!scaling_ || !step.had_samples) return;
  if (!last_ranks_.empty()) {
    loss_scale_ = std::max(loss_scale_ / 2, 1 / kLargestScale);
    finite_steps_ = 0;
  } else if (++finite_steps_ >= scaling_->growth_interval) {
    loss_scale_ = std::min(loss_scale_ * 2, kLargestScale);
    finite_steps_ = 0;
  }
}

void GradScaler::record_later(const Step& step, const at::Tensor& not_finite) {
  found_inf_ = not_finite.max();
  unread_.emplace_back(step, not_finite);
  if (!scaling_ || !step.had_samples) return;
  at::_amp_update_scale_(device_scale_, device_finite_steps_, found_inf_, 2, 0.5,
                         std::min<std::int64_t>(scaling_->growth_interval, INT32_MAX));
  device_inverse_ = device_scale_.clamp_(1 / kLargestScale, kLargestScale).reciprocal();
}

void GradScaler::catch_up(std::size_t unread) {
  while (unread_.size() > unread) {
    const auto [step, not_finite] = std::move(unread_.front());
    unread_.pop_front();
    const auto* flags = not_finite.get().const_data_ptr<float>();
    group_.state().throw_if_failed();  // An aborted sum would blame all other ranks.
    std::vector<int> ranks;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (flags[rank] != 0) ranks.push_back(rank);
    }
    record(step, std::move(ranks));
  }
}

at::Tensor GradScaler::found_inf(bool sums_confirmed) const {
  at::Tensor failed = sums_confirmed ? at::Tensor() : group_.state().failure_flag();
  if (!found_inf_.defined()) return failed;
  return failed.defined() ? at::maximum(failed, found_inf_) : found_inf_;
}

Value GradScaler::save() const {
  return scaling_ ? Dict{{"scale", loss_scale_}, {"finite_steps", finite_steps_}} : Value();
}

Value GradScaler::save_all() const { return Tuple{save(), skipped_steps_}; }

void GradScaler::load(const Value& saved) {
  if (saved.is<Tuple>()) {
    skipped_steps_ = saved[1].as<std::int64_t>();
    return load(saved[std::size_t{0}]);
  }
  unread_.clear();
  found_inf_.reset();
  last_ranks_.clear();
  if (scaling_ && !saved.is_none()) {
    loss_scale_ = saved["scale"].as<double>();
    finite_steps_ = saved["finite_steps"].as<std::int64_t>();
  }
  send_scale_to_device();
}

}  // namespace allstep::detail
