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
    case Operation::AllToAll:
      return to.all_to_all(std::move(what.buffer), std::move(what.call));
    case Operation::Barrier:
      break;
  }
  return to.barrier(std::move(what.call));
}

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
  void set_timeout(Seconds timeout) override {
    Communicator::set_timeout(timeout);
    host_->set_timeout(timeout);
  }
  void extend_timeout(Seconds extra) override { host_->extend_timeout(extra); }
  void throw_if_failed() override {
    device_->throw_if_failed();
    host_->throw_if_failed();
  }
  void drain() override { host_->drain(); }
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

std::shared_ptr<Communicator> fail_together(std::shared_ptr<Communicator> host,
                                            std::shared_ptr<DeviceCommunicator> device) {
  return std::make_shared<FailsTogether>(std::move(host), std::move(device));
}

}  // namespace allstep::detail::nccl
