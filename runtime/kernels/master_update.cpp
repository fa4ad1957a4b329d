#include "runtime/kernels/master_update.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <bit>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/rule.h"

namespace allstep::detail {
namespace {

static_assert(sizeof(MasterLaunch) <= 4096);

using RuleNumbers = std::array<double, sizeof(MasterRule) / sizeof(double)>;

void launch_on_cpu(const at::Tensor& like, const MasterLaunch& launch) {
  const auto update = like.scalar_type() == at::kHalf ? update_master_chunk<at::Half>
                                                      : update_master_chunk<at::BFloat16>;
  for (int chunk = 0; chunk < launch.chunks; ++chunk) update(launch, chunk, 0, 1);
}

TORCH_LIBRARY(allstep, library) {
  library.def(
      "master_update_(Tensor(a!)[] weights, Tensor(b!)[] grads, Tensor(c!)[] masters, "
      "Tensor(d!)[] first_moments, Tensor(e!)[] second_moments, Tensor[] state_steps, "
      "float[] rule, Tensor? grad_scale, Tensor? found_inf) -> ()");
  library.impl("master_update_", c10::DispatchKey::CPU, &master_update_by<launch_on_cpu>);
}

}  // namespace

void update_with_masters(const UpdateBatch& batch, const UpdatePass& pass) {
  static const auto operation = c10::Dispatcher::singleton()
                                    .findSchemaOrThrow("allstep::master_update_", "")
                                    .typed<decltype(master_update_by<launch_on_cpu>)>();
  // Only the device knows the count of steps. After endlessly many, Adam's corrections are 1.
  const UpdateCoefficients update = update_at(batch.rule, INT64_MAX, batch.first, 1);
  const MasterRule rule{
      update.coupled_decay,  update.weight_kept,          update.step_size, update.momentum,
      update.gradient_share, update.nesterov ? 1.0 : 0.0, update.beta2,     update.eps};
  const FusedArguments lists(batch, pass);
  operation.call(lists.weights, lists.gradients, lists.masters, lists.moments[0], lists.moments[1],
                 lists.steps, std::bit_cast<RuleNumbers>(rule), lists.divisor, lists.found_inf);
}

}  // namespace allstep::detail
