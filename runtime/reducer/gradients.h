#pragma once

#include <allstep/value.h>

#include <optional>

#include "runtime/reducer/block.h"

namespace allstep::detail {

/// The gradients of a model in their buckets, and what each parameter's `.grad` shows of them.
class Gradients {
 public:
  /// What this rank's buckets hold.
  enum class Form : std::uint8_t {
    Addend,  ///< Its own contribution: the gradient is the sum over all ranks.
    Sliced,  ///< The gradient, in this rank's part of each bucket only.
    Whole,
  };

  /// `parameters` are distinct and dense. Nothing is laid out yet.
  Gradients(GroupState& group, NamedTensors parameters, std::size_t bucket_bytes);

  int count() const { return static_cast<int>(parameters_.size()); }
  const std::string& name(int index) const { return parameters_[index].first; }
  const at::Tensor& parameter(int index) const { return parameters_[index].second; }
  const Block& block() const { return *block_; }
  const Layout& layout() const { return block_->layout(); }
  const at::Tensor& view(int index) const { return views_[index]; }
  Slice own_slice(int index) const { return layout().slice_of(index, group_.host().rank()); }
  Form form() const { return form_; }

  /// Whether the kernels can do all the arithmetic; otherwise ATen does.
  bool native() const { return native_; }
  /// What a step leaves. Addends stay in shared memory for the optimizer to sum as it updates.
  Form form_after_step() const;

  std::shared_ptr<const Layout> plan(const std::vector<int>& order) const;
  /// Collective. Gradients that are still wanted must have been through make_addends().
  void lay_out(std::shared_ptr<const Layout> layout, const Call& call);
  /// Throws if a parameter has been converted or resized.
  void check_unchanged(const Call& call) const;

  /// Gives the gradients to the sharded optimizer `owner`, or with null to everybody.
  void shard_for(const void* owner);
  const void* owner() const { return owner_; }

  /// Turns what the last step left in `.grad` into addends, so that the next one adds to it.
  void make_addends();
  /// Sets the `.grad` of the `used` parameters.
  void publish(const std::vector<std::uint8_t>& used, Form form);
  void discard();

  /// The parameters that have a gradient. One that the user has replaced is copied to its bucket,
  /// unless the step `must_be_ours`.
  std::vector<int> present(bool must_be_ours, const Call& call);
  /// A factor that clipping has left for the optimizer's pass to apply.
  double pending_scale() const { return pending_scale_; }
  /// Collective.
  at::Tensor clip(const Group& group, double max_norm, const Call& call);

 private:
  bool is_ours(int index) const;
  at::Tensor squares_of_own_slices(const std::vector<int>& indices);

  GroupState& group_;
  NamedTensors parameters_;
  std::vector<Shape> shapes_;
  std::size_t bucket_bytes_;
  std::optional<Block> block_;
  std::vector<at::Tensor> views_;
  std::vector<at::Tensor> stand_ins_;  ///< What `.grad` is while no rank has the whole gradient.
  bool native_ = false;
  const void* owner_ = nullptr;
  Form form_ = Form::Whole;
  double pending_scale_ = 1;
};

}  // namespace allstep::detail
