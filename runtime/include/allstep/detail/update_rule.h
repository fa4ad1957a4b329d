#pragma once

#include <cstdint>

namespace allstep::detail {

enum class Algorithm : std::uint8_t { Sgd, Adam, AdamW };

/// The options of any of the optimizers.
struct UpdateRule {
  Algorithm algorithm = Algorithm::Sgd;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;  ///< SGD's momentum.
  double beta2 = 0;
  double eps = 0;
  double dampening = 0;
  bool nesterov = false;
  bool master_weights = false;
};

}  // namespace allstep::detail
