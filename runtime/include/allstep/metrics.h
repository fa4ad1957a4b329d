#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <cstdint>
#include <map>
#include <string>

namespace allstep {

/// Weighted means over batches and ranks.
class Metrics : public detail::Stateful {
 public:
  struct Mean {
    double value = 0;  ///< NaN if the weight is 0.
    double weight = 0;
  };

  explicit Metrics(Group group) : group_(std::move(group)) {}

  /// Adds a mean over `weight` things. With a weight of 0 the mean is ignored, even if it is NaN.
  void add(const std::string& name, double mean, double weight);
  /// The same for a one-element tensor, without waiting for its device.
  void add(const std::string& name, const at::Tensor& mean, double weight);

  /// Collective. Everything that any rank added since the last reset().
  std::map<std::string, Mean> compute(const Call& call = {}) const;
  void reset();

  detail::StateDict state_dict(detail::Scope scope) override;
  void load_state_dict(const detail::StateSource& source, detail::Scope scope) override;

 private:
  struct Sum {
    double total = 0;
    double weight = 0;
    at::Tensor on_device;
  };

  std::vector<Value> sums_of_all_ranks(const Call& call) const;
  Dict own_sums() const;
  void add_sums(const Value& sums);

  Group group_;
  std::map<std::string, Sum> sums_;
  std::int64_t resets_ = 0;
  int generation_ = 0;  ///< Of the group's connection, when the oldest sum began.
};

}  // namespace allstep
