#pragma once

#include <map>
#include <mutex>

#include "runtime/reducer/autograd.h"
#include "runtime/reducer/gradients.h"

namespace allstep::detail {

/// Takes gradients from backward into their buckets, and sends each bucket off when it is full.
///
/// Buckets leave in the order of the layout, each once per step, whatever order they fill in. So
/// all ranks make the same calls, even if their graphs differ.
class Reducer {
 public:
  /// What became of a parameter in a step. The ranks agree on the highest.
  enum Use : std::uint8_t { Unused, Used, Spilled };

  struct Settings {
    bool check_finite;
    double scale;  ///< Of what backward delivers.
    Call call;     ///< Of the buckets' collectives.
  };

  Reducer(GroupState& group, Gradients& gradients);

  /// Whether a parameter has been unfrozen that has no bucket.
  bool needs_layout() const;

  /// Starts a step from the addends in `.grad`, which is undefined until the step ends.
  void open(Settings settings);
  /// Runs `backward`. With `launch`, buckets leave meanwhile, so it must be the step's last.
  void collect(const std::function<void()>& backward, bool launch);
  /// Sends the buckets that are left, with zeros for what this rank has not used.
  void flush();

  const std::vector<std::uint8_t>& uses() const { return uses_; }
  /// The parameters whose gradients came in this step, by their last arrival.
  std::vector<int> arrival_order() const;
  /// Whether this rank's gradients were finite, or went unchecked. It waits for the device.
  bool finite() const;
  /// The first parameter known to have had a gradient that is not finite, or "".
  const std::string& non_finite_name() const { return non_finite_name_; }

  /// Makes tensor operations see the reduced buckets.
  void join();
  /// Collective. Reduces what came after its bucket had left, on any rank.
  void add_spills(const Group& group, const std::vector<std::uint8_t>& agreed_uses);

 private:
  struct Bucket {
    int awaited = 0;
    bool checked = true;
    std::vector<Stream> producers;
    WorkPtr work;
    Timeline::Clock::time_point launched;
  };

  void receive(int index, const at::Tensor& gradient);
  void store(int index, const at::Tensor& gradient, double scale);
  void spill(int index, const at::Tensor& gradient);
  void note_stream(Bucket& bucket) const;
  void check_on_device(const at::Tensor& values);
  void launch_next();

  GroupState& group_;
  Gradients& gradients_;
  Settings settings_{};

  std::mutex mutex_;  ///< Autograd calls from threads of its own.
  bool collecting_ = false;
  bool launching_ = false;
  std::vector<Bucket> buckets_;
  int launched_ = 0;
  std::vector<std::uint8_t> uses_;
  std::vector<std::uint8_t> awaited_;
  std::vector<int> arrivals_;  ///< When each gradient last came, from 1.
  int clock_ = 0;
  std::map<int, at::Tensor> spills_;
  std::string non_finite_name_;
  at::Tensor largest_;  ///< Magnitude among what the kernels did not check.

  std::vector<std::unique_ptr<GradientHook>> hooks_;
};

}  // namespace allstep::detail
