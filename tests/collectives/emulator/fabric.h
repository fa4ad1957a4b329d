#pragma once

#include <atomic>

#include "collectives/communicator.h"
#include "common/file_descriptor.h"

namespace allstep::test {

/// What an NCCL kernel is asked to do. `count` is per rank for the operations that have parts.
struct Kernel {
  detail::Operation operation;
  const std::byte* send;
  std::byte* receive;
  std::size_t count;
  detail::DataType type;
  ReduceOp op = ReduceOp::Sum;
  int root = 0;
  bool averages = false;
  bool registered = false;  ///< Whether both buffers are.
};

/// The links between emulated GPUs: memory that threads or processes share.
///
/// It is as blind as NCCL. A missing peer or a call of another shape makes it wait until it is
/// stopped, and calls that only happen to have the same shape are combined. The shape includes
/// whether the buffers are registered, which NCCL needs of all ranks or none.
class Fabric {
 public:
  static constexpr int kMostRanks = 8;

  static detail::FileDescriptor create();

  Fabric(const std::string& path, int rank, int size);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric();

  bool all_have_joined() const;
  void run(const Kernel& kernel);
  /// Ends the running kernel and all later ones, with their work undone.
  void stop() { stopped_ = true; }
  /// Likewise, but as NCCL's abort does it: those kernels still signal their peers, whose own then
  /// end with stale data.
  void abort() {
    aborted_ = true;
    stop();
  }

 private:
  struct Post;

  /// Has every rank show `bytes` at `source`, and calls `use` with all of them, piece by piece.
  template <typename Use>
  void share(std::uint64_t shape, const std::byte* source, std::size_t bytes, const Use& use);
  bool meet();
  bool is_cut_short() const;

  int rank_;
  int size_;
  Post* posts_;
  std::uint64_t kernels_ = 0;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> aborted_ = false;
};

}  // namespace allstep::test
