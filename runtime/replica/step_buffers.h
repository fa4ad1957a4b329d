#pragma once

#include <allstep/replica.h>

#include <map>
#include <optional>
#include <string>

namespace allstep::detail {

/// A model's buffers as a step found them, for a step that runs forward more than once.
///
/// Every fixed micro-batch starts from these, and so does not depend on which others its rank has
/// run. The step then moves each running statistic once, by the mean of the micro-batches' moves.
class StepBuffers {
 public:
  explicit StepBuffers(const Model& model);

  void restore() const;
  /// Also forgets the micro-batches so far.
  void start_over();
  /// Notes where the forward pass of a micro-batch has moved the running statistics.
  void add_statistics(std::int64_t samples);
  /// Collective. Gives all ranks the statistics of the step.
  void merge_statistics(const Group& group, const Call& call);

 private:
  /// The running statistics of one type, end to end.
  struct Statistics {
    at::Tensor start;
    at::Tensor moves;  ///< Each times its samples, in float64.
  };

  const Model& model_;
  std::map<std::string, at::Tensor> others_;
  std::map<at::ScalarType, Statistics> statistics_;
  std::int64_t samples_ = 0;
};

/// Fingerprints of buffers, by name. Taking them waits for the device.
using BufferFingerprints = std::map<std::string, std::uint64_t>;
BufferFingerprints fingerprints_of(const NamedTensors& buffers);
/// The name of a buffer that both have, with different values.
std::optional<std::string> changed_buffer(const BufferFingerprints& one,
                                          const BufferFingerprints& other);

}  // namespace allstep::detail
