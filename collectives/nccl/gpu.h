#pragma once

#include <allstep/error.h>

#include <memory>
#include <mutex>
#include <string>

#include "collectives/nccl/api.h"

namespace allstep::detail::nccl {

/// CUDA or NCCL reported an error, which may yet be another rank's fault.
class VendorError : public Error {
 public:
  using Error::Error;
};

using OwnedStream = std::shared_ptr<CUstream_st>;
using OwnedEvent = std::shared_ptr<CUevent_st>;

/// What all of a process's communicators on one GPU share. NCCL's kernels can deadlock if those of
/// two communicators run at once, or if two threads issue them at once.
struct LaunchQueue {
  OwnedStream stream;
  std::mutex issuing;
};

/// One GPU, and the Api that reaches it. What it makes may outlive it.
class Gpu {
 public:
  /// Local rank r takes the r-th visible GPU. Past the last it starts over, since a launcher may
  /// show each rank only its own; connecting refuses ranks that do share one. Throws if there is
  /// none.
  static Gpu for_local_rank(std::shared_ptr<Api> api, int local_rank);

  Gpu(std::shared_ptr<Api> api, int index) : api_(std::move(api)), index_(index) {}

  /// Makes the GPU the calling thread's for a while, or for good if it had not chosen one.
  /// Meanwhile the thread's calls do not spoil a graph capture, whichever thread has begun it.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Gpu& gpu_;
    int before_ = 0;
    cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  };

  Api& api() const { return *api_; }
  int index() const { return index_; }
  std::string pci_address() const;
  /// For example "2.28.9".
  std::string nccl_version() const;

  /// These throw a VendorError: "CUDA cannot <action> (<why>)". ncclInProgress passes.
  void check(cudaError_t error, const char* action) const;
  void check(ncclResult_t result, const char* action) const;

  // The rest need a Scope.

  /// Of the highest priority, and not tied to the default stream.
  OwnedStream make_stream() const;
  std::shared_ptr<LaunchQueue> launch_queue() const;
  OwnedEvent make_event() const;
  void record(const OwnedEvent& event, cudaStream_t stream) const;
  void make_wait(cudaStream_t stream, const OwnedEvent& event) const;
  bool has_happened(const OwnedEvent& event) const;
  /// Memory for use on `stream` and on those that wait for it. Neither end of it blocks.
  std::shared_ptr<void> allocate(std::size_t bytes, const OwnedStream& stream) const;
  /// Host memory that a queued copy reads only when it runs. For a few bytes: it is never freed,
  /// since that would wait for the whole GPU.
  void* allocate_pinned(std::size_t bytes) const;

 private:
  std::shared_ptr<Api> api_;
  int index_;
};

}  // namespace allstep::detail::nccl
