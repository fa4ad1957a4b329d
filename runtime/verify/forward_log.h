#pragma once

#include <allstep/group.h>

#include <map>
#include <mutex>

#include "runtime/verify/step_record.h"

namespace allstep::detail {

/// What forward has computed since the last step. It tells where a difference begins.
class ForwardLog {
 public:
  /// What is kept of a layer's input or output. Each adds up over the ranks and the micro-batches,
  /// whichever dimension the samples lie along.
  enum Sum : std::uint8_t { Count, Values, Magnitudes, Squares };

  /// `name` says what the tensor is, and `source` which layer's forward has computed it, if any.
  void add_tensor(const std::string& name, const std::string& source, const at::Tensor& tensor);
  /// A number that forward has changed in a module, such as a counter.
  void set_attribute(const std::string& name, double value);
  /// The state of a generator that Draws does not replace, if the program has drawn from it.
  void set_generator(const std::string& name, double checksum);
  void notice_type(at::ScalarType type);
  /// Notices the types in a loss's graph.
  void notice_loss(const at::Tensor& loss);

  /// Collective. Starts anew.
  void move_to(StepRecord& record, const Group& group, const Call& call);

 private:
  std::mutex mutex_;
  std::vector<std::string> order_;
  std::map<std::string, at::Tensor> sums_;
  std::map<std::string, at::Tensor> attributes_;
  std::map<std::string, at::Tensor> generators_;
  double epsilon_ = 0;
};

/// Separates the name from the source in StepRecord::layers.
inline constexpr char kSourceSeparator = '|';

}  // namespace allstep::detail
