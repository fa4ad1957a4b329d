#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <memory>
#include <vector>

#include "runtime/reducer/exchange.h"
#include "runtime/reducer/spills.h"

namespace allstep::detail {

/// The buckets of one step: it fills them, and sends each once, in the order of the layout. What no
/// bucket takes goes to its Spills.
class Buckets {
 public:
  /// What became of a parameter in a step. The ranks agree on the highest.
  enum Use : std::uint8_t { Unused, Used, Spilled };

  enum class Check : std::uint8_t {
    None,
    Finite,
    /// For gradients that still have their loss scale, and so are near the limit of their type:
    /// also that the sum over the ranks cannot overflow.
    FiniteSum
  };

  Buckets(Comm& group, Exchange& exchange, const Parameters& parameters, Check check, Call call);

  int count() const { return static_cast<int>(buckets_.size()); }
  int sent() const { return sent_; }
  const Call& call() const { return call_; }

  /// Gives a parameter a dense gradient of zero, or with `in_place` the partial that its bucket
  /// holds.
  void keep(int parameter, bool in_place);
  /// Adds to a parameter's dense partial. Without a bucket that has yet to leave, that is a spill.
  void add(int parameter, const at::Tensor& gradient, const Factor& scale);
  /// Adds a sparse gradient that is to stay sparse.
  void add_sparse(int parameter, const at::Tensor& gradient, const Factor& scale);
  /// Writes what add() has collected for a bucket, or for all.
  void write(int bucket);
  void write_all();

  /// Collective. What this rank has not used goes as zeros.
  void send_next();
  /// Once all buckets have been sent. Makes tensor operations see the results.
  void join();
  /// Collective. Sums what any rank has spilled, and adds that to the buckets. Returns the
  /// gradients that no bucket holds, by parameter: the sparse ones, and those that have no bucket.
  std::map<int, at::Tensor> add_spills(const Group& group,
                                       std::span<const std::uint8_t> agreed_uses);

  const std::vector<std::uint8_t>& uses() const { return uses_; }
  /// The first parameter that the kernels found not to be finite, or -1.
  int first_not_finite() const { return first_not_finite_; }
  /// On CPUs: whether all of this rank's gradients were finite.
  bool are_finite_on_host() const;
  /// On a device, once after join(): FiniteFlags::read(). Collective if any rank has spilled.
  at::Tensor read_finite_flags(std::span<const std::uint8_t> agreed_uses) const;

 private:
  struct Bucket {
    std::vector<Transfer> pending;
    std::vector<c10::Stream> pending_on;  ///< For each, on a device.
    WorkPtr work;
    Timeline::Clock::time_point sent;
  };

  void store(int parameter, const Transfer& transfer, const Factor& scale);
  void note_magnitude(const at::Tensor& magnitude);
  void check_spills();
  c10::Stream current_stream() const;
  /// Makes the calling thread's stream wait for all others that have had a part in the step.
  void join_streams();

  Comm& group_;
  Exchange& exchange_;
  bool on_device_;
  bool check_finite_;
  double headroom_;  ///< How many times as large a float16 gradient must be able to get.
  Call call_;
  std::vector<Bucket> buckets_;
  int sent_ = 0;
  Factor pending_scale_;
  std::vector<std::uint8_t> uses_;
  enum class Content : std::uint8_t { Stale, Pending, Written };
  std::vector<Content> contents_;
  std::vector<bool> is_dense_;  ///< Whether this rank has had a dense gradient.
  Spills spills_;
  std::vector<c10::Stream> streams_;
  int first_not_finite_ = -1;
  std::vector<at::Tensor>
      magnitudes_;  ///< The largest in each piece that the kernels did not check.
};

}  // namespace allstep::detail
