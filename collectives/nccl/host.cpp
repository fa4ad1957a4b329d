#include <algorithm>
#include <deque>
#include <mutex>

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

class Staged final : public Communicator {
 public:
  /// Needs a Gpu::Scope.
  Staged(std::shared_ptr<DeviceCommunicator> device, const Gpu& gpu)
      : Communicator(device->rank(), device->size(), device->timeout()),
        device_(std::move(device)),
        gpu_(gpu),
        stream_(gpu.make_stream()) {}

  std::string_view backend() const override { return "nccl"; }
  void extend_timeout(Seconds extra) override { device_->extend_timeout(extra); }

 private:
  struct Job final : Work {
    Job(Staged& owner, Buffer host) : owner(owner), host(std::move(host)) {}

    void wait() override {
      const std::lock_guard lock(owner.mutex_);
      while (!delivered) owner.deliver_first();
    }

    Staged& owner;
    Buffer host;
    std::shared_ptr<void> copy;
    WorkPtr work;
    bool delivered = false;
  };

  WorkPtr start(Collective collective) override {
    const auto job = std::make_shared<Job>(*this, collective.buffer);
    const Buffer& host = job->host;
    const std::lock_guard lock(mutex_);
    // A collective must see the result of an earlier one on the same memory.
    while (
        std::ranges::any_of(jobs_, [&](auto& earlier) { return overlap(earlier->host, host); })) {
      deliver_first();
    }
    if (host.count > 0) {
      const Gpu::Scope scope(gpu_);
      job->copy = gpu_.allocate(host.bytes(), stream_);
      copy(job->copy.get(), host.data, host.bytes(), cudaMemcpyHostToDevice);
    }
    collective.buffer = {job->copy.get(), host.count, host.type, job->copy, {stream_.get()}};
    job->work = pass_on(*device_, std::move(collective));
    jobs_.push_back(job);
    return job;
  }

  // A copy to pageable memory blocks, so it is made only after a wait that has a deadline.
  void deliver_first() {
    Job& job = *jobs_.front();
    job.work->wait();
    if (job.copy) {
      const Gpu::Scope scope(gpu_);
      copy(job.host.data, job.copy.get(), job.host.bytes(), cudaMemcpyDeviceToHost);
      gpu_.check(gpu_.api().stream_synchronize(stream_.get()), "copy to the host");
    }
    job.copy.reset();
    job.host.owner.reset();
    job.delivered = true;
    jobs_.pop_front();
  }

  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) const {
    gpu_.check(gpu_.api().memcpy_async(target, source, bytes, kind, stream_.get()), "copy memory");
  }

  static bool overlap(const Buffer& one, const Buffer& other) {
    const auto begin = [](const Buffer& of) { return reinterpret_cast<std::uintptr_t>(of.data); };
    return begin(one) < begin(other) + other.bytes() && begin(other) < begin(one) + one.bytes();
  }

  std::shared_ptr<DeviceCommunicator> device_;
  Gpu gpu_;
  OwnedStream stream_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Job>> jobs_;
};

class FailsTogether final : public Communicator {
 public:
  FailsTogether(std::shared_ptr<Communicator> host, std::shared_ptr<DeviceCommunicator> device)
      : Communicator(host->rank(), host->size(), host->timeout()),
        host_(std::move(host)),
        device_(std::move(device)) {
    host_->set_interrupt_check([this] {
      check_interrupt();
      device_->throw_if_failed();
    });
  }

  std::string_view backend() const override { return host_->backend(); }
  void extend_timeout(Seconds extra) override { host_->extend_timeout(extra); }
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
