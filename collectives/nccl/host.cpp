#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "collectives/nccl/communicator.h"

namespace allstep::detail::nccl {
namespace {

WorkPtr pass_on(Communicator& to, Collective what) {
  switch (what.operation) {
    case Operation::AllReduce:
      return to.all_reduce(std::move(what.buffer), what.op, std::move(what.call));
    case Operation::Broadcast:
      return to.broadcast(std::move(what.buffer), what.root, std::move(what.call));
    case Operation::AllGather:
      return to.all_gather(std::move(what.buffer), std::move(what.call));
    case Operation::ReduceScatter:
      return to.reduce_scatter(std::move(what.buffer), what.op, std::move(what.call));
    case Operation::Barrier:
      break;
  }
  return to.barrier(std::move(what.call));
}

/// What a Staged shares with its work, which the watchdog may deliver.
struct Staging {
  Staging(const Gpu& gpu, OwnedStream stream) : gpu(gpu), stream(std::move(stream)) {}

  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) const {
    gpu.check(gpu.api().memcpy_async(target, source, bytes, kind, stream.get()), "copy memory");
  }

  Gpu gpu;
  OwnedStream stream;
  Completions completions;
};

class StagedWork final : public Work, public std::enable_shared_from_this<StagedWork> {
 public:
  StagedWork(std::shared_ptr<Staging> staging, Communicator& device, Collective collective)
      : staging_(std::move(staging)), host_(collective.buffer) {
    if (host_.count > 0) {
      const Gpu::Scope scope(staging_->gpu);
      copy_ = staging_->gpu.allocate(host_.bytes(), staging_->stream);
      staging_->copy(copy_.get(), host_.data, host_.bytes(), cudaMemcpyHostToDevice);
    }
    collective.buffer = {copy_.get(), host_.count, host_.type, copy_, {staging_->stream.get()}};
    on_device_ = pass_on(device, std::move(collective));
  }

  void wait() override {
    try {
      on_device_->wait();
      deliver(nullptr);
    } catch (...) {
      deliver(std::current_exception());
    }
    staging_->completions.drop_buffers();
    rethrow_failure();
  }

  bool overlaps(const Buffer& other) const {
    const auto begin = [](const Buffer& of) { return reinterpret_cast<std::uintptr_t>(of.data); };
    return begin(host_) < begin(other) + other.bytes() &&
           begin(other) < begin(host_) + host_.bytes();
  }

  /// A copy to pageable memory blocks, so it is made only once the collective has ended.
  void deliver(std::exception_ptr failure) {
    std::call_once(delivered_, [&] {
      try {
        if (copy_ && !failure) copy_back();
      } catch (const Error&) {
        failure = std::current_exception();
      }
      copy_.reset();
      staging_->completions.end(*this, std::move(host_.owner), failure);
    });
    staging_->completions.run_continuations();
  }

 private:
  void hasten() override {
    if (hastened_.exchange(true)) return;
    on_device_->then(
        [self = shared_from_this()](const std::exception_ptr& failure) { self->deliver(failure); });
  }

  void copy_back() const {
    const Gpu& gpu = staging_->gpu;
    const Gpu::Scope scope(gpu);
    staging_->copy(host_.data, copy_.get(), host_.bytes(), cudaMemcpyDeviceToHost);
    gpu.check(gpu.api().stream_synchronize(staging_->stream.get()), "copy to the host");
  }

  std::shared_ptr<Staging> staging_;
  Buffer host_;
  std::shared_ptr<void> copy_;
  WorkPtr on_device_;
  std::once_flag delivered_;
  std::atomic<bool> hastened_ = false;
};

class Staged final : public Communicator {
 public:
  /// Needs a Gpu::Scope.
  Staged(std::shared_ptr<DeviceCommunicator> device, const Gpu& gpu)
      : Communicator(device->members(), device->timeout()),
        device_(std::move(device)),
        staging_(std::make_shared<Staging>(gpu, gpu.make_stream())) {}

  ~Staged() override {
    for (const auto& work : pending_)
      work->deliver(std::make_exception_ptr(Error("the group was closed")));
    staging_->completions.drop_buffers();
  }

  std::string_view backend() const override { return "nccl"; }
  void extend_timeout(Seconds extra) override { device_->extend_timeout(extra); }
  void throw_if_failed() override { device_->throw_if_failed(); }

 private:
  WorkPtr start(Collective collective) override {
    staging_->completions.drop_buffers();
    std::erase_if(pending_, [](const auto& work) { return work->has_ended(); });
    // A collective must see the result of an earlier one on the same memory.
    for (const auto& earlier : std::vector(pending_)) {
      if (earlier->overlaps(collective.buffer)) earlier->wait();
    }
    return pending_.emplace_back(
        std::make_shared<StagedWork>(staging_, *device_, std::move(collective)));
  }

  std::shared_ptr<DeviceCommunicator> device_;
  std::shared_ptr<Staging> staging_;
  std::vector<std::shared_ptr<StagedWork>> pending_;
};

class FailsTogether final : public Communicator {
 public:
  FailsTogether(std::shared_ptr<Communicator> host, std::shared_ptr<DeviceCommunicator> device)
      : Communicator(host->members(), host->timeout()),
        host_(std::move(host)),
        device_(std::move(device)) {
    host_->set_interrupt_check([this] {
      check_interrupt();
      device_->throw_if_failed();
    });
  }

  std::string_view backend() const override { return host_->backend(); }
  void extend_timeout(Seconds extra) override { host_->extend_timeout(extra); }
  void throw_if_failed() override {
    device_->throw_if_failed();
    host_->throw_if_failed();
  }
  Allocation allocate(std::size_t bytes, const Call& call) override {
    return host_->allocate(bytes, call);
  }

 private:
  WorkPtr start(Collective collective) override {
    device_->throw_if_failed();
    return pass_on(*host_, std::move(collective));
  }

  std::shared_ptr<Communicator> host_;
  std::shared_ptr<DeviceCommunicator> device_;
};

}  // namespace

std::shared_ptr<Communicator> stage_through(std::shared_ptr<DeviceCommunicator> device,
                                            const Gpu& gpu) {
  const Gpu::Scope scope(gpu);
  return std::make_shared<Staged>(std::move(device), gpu);
}

std::shared_ptr<Communicator> fail_together(std::shared_ptr<Communicator> host,
                                            std::shared_ptr<DeviceCommunicator> device) {
  return std::make_shared<FailsTogether>(std::move(host), std::move(device));
}

}  // namespace allstep::detail::nccl
