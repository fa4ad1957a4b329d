#include "runtime/kernels/rule.h"

#include <allstep/error.h>

#include <cmath>

#include "common/text.h"

namespace allstep::detail {
namespace {

void require_below(const char* name, double value, double limit) {
  if (value >= 0 && value < limit) return;
  throw Error(concat("the optimizer's ", name, " must be at least 0",
                     std::isinf(limit) ? "" : concat(" and below ", limit), ", not ", value));
}

}  // namespace

void check_rule(const UpdateRule& rule) {
  require_below("lr", rule.lr, INFINITY);
  require_below("weight_decay", rule.weight_decay, INFINITY);
  if (rule.algorithm == Algorithm::Sgd) {
    require_below("momentum", rule.beta1, INFINITY);
    if (rule.nesterov && (rule.beta1 == 0 || rule.dampening != 0)) {
      throw Error("Nesterov momentum needs a momentum and no dampening");
    }
  } else {
    require_below("beta1", rule.beta1, 1);
    require_below("beta2", rule.beta2, 1);
    require_below("eps", rule.eps, INFINITY);
  }
}

std::vector<const char*> moment_names(const UpdateRule& rule) {
  if (rule.algorithm != Algorithm::Sgd) return {"exp_avg", "exp_avg_sq"};
  if (rule.beta1 != 0) return {"momentum_buffer"};
  return {};
}

bool takes_sparse_gradients(const UpdateRule& rule) {
  return rule.algorithm == Algorithm::Sgd && rule.beta1 == 0 && rule.weight_decay == 0;
}

UpdateCoefficients update_at(const UpdateRule& rule, std::int64_t step, bool new_moments,
                             double gradient_scale) {
  UpdateCoefficients update{
      .gradient_scale = gradient_scale, .step_size = rule.lr, .momentum = rule.beta1};
  if (rule.algorithm == Algorithm::AdamW) {
    update.weight_kept = 1 - rule.lr * rule.weight_decay;
  } else {
    update.coupled_decay = rule.weight_decay;
  }
  if (rule.algorithm == Algorithm::Sgd) {
    update.gradient_share = new_moments ? 1 : 1 - rule.dampening;
    update.nesterov = rule.nesterov;
    return update;
  }
  const auto steps = static_cast<double>(step);
  update.adam = true;
  update.gradient_share = 1 - rule.beta1;
  update.step_size /= 1 - std::pow(rule.beta1, steps);
  update.beta2 = rule.beta2;
  update.inverse_root_correction = 1 / std::sqrt(1 - std::pow(rule.beta2, steps));
  update.eps = rule.eps;
  return update;
}

}  // namespace allstep::detail
