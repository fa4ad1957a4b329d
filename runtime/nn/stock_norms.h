#pragma once

#include <allstep/group.h>

#include <functional>
#include <string>

namespace allstep::detail {

/// While it lives, at::batch_norm() in training mode sees the group's global batch if it is given
/// `weight` or `running_mean`. LibTorch's layers have no virtual forward() to replace, so the
/// operator is caught in the dispatcher, and a layer is known by its tensors.
class StockNorm {
 public:
  StockNorm(Group group, std::string name, at::Tensor weight, at::Tensor running_mean,
            std::function<bool()> is_training);
  StockNorm(const StockNorm&) = delete;
  StockNorm& operator=(const StockNorm&) = delete;
  ~StockNorm();

  bool has(const at::Tensor& weight, const at::Tensor& running_mean) const;

 private:
  class Interception;

  Group group_;
  std::string name_;
  at::Tensor weight_;
  at::Tensor running_mean_;
  /// A layer without running statistics uses the batch's in evaluation too, and is local there.
  std::function<bool()> is_training_;
};

}  // namespace allstep::detail
