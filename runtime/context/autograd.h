#pragma once

#include <allstep/group.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

// All that allstep needs of autograd's internals.
namespace allstep::detail {

struct TrainingContext;

/// While it lives, offers a parameter's gradients to `take` before they accumulate in `.grad`. They
/// only get there if it returns false. A gradient may be undefined.
class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, std::function<bool(const at::Tensor&)> take);
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook();

  /// False once autograd has given the parameter a new accumulator, as it does after a conversion.
  /// An accumulator that stays is told of a new shape, as after `parameter.data = resized`.
  bool follow(const at::Tensor& parameter) const;

 private:
  std::function<void()> remove_;
  const void* accumulator_;
};

/// Takes the parameters' post-accumulate hooks away, which autograd would run with no gradient.
/// The result puts them back.
std::function<void()> suspend_post_accumulate_hooks(const std::vector<at::Tensor>& parameters);

/// Runs the parameter's hooks from register_post_accumulate_grad_hook(), if it has any.
void run_post_accumulate_hooks(const at::Tensor& parameter);

struct SeededLoss {
  at::Tensor loss;
  double seed;
  at::Tensor scale;  ///< A further factor on the device, or undefined.
};

/// The leaves to which backward from the losses would give a gradient.
std::vector<at::Tensor> leaves_under(const std::vector<SeededLoss>& losses);

/// Backward from the sum of seed * loss. A loss with a seed of 0 adds nothing, not even NaN, but
/// the collectives in its graph still run, since other ranks send gradients through them.
void run_backward(const TrainingContext& context, const std::vector<SeededLoss>& losses,
                  bool retain_graph);

using CollectiveBackward = std::function<std::vector<at::Tensor>(
    const at::Tensor& gradient, const std::vector<at::Tensor>& saved)>;

/// Makes `output` a function of `inputs` whose backward is a collective. One that `gathers` gives
/// all ranks the same output.
void set_collective_backward(const Group& group, const at::Tensor& output,
                             const std::vector<at::Tensor>& inputs,
                             const std::vector<at::Tensor>& saved, CollectiveBackward backward,
                             bool gathers = false);

}  // namespace allstep::detail
