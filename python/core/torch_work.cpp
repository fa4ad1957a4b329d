#include "python/core/torch_work.h"

#include <ATen/core/grad_mode.h>
#include <ATen/core/jit_type.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <cstdio>
#include <limits>
#include <utility>

#include "common/deadline.h"
#include "common/text.h"
#include "python/core/convert.h"
#include "runtime/comm/comm.h"

namespace allstep::python {
namespace {

constexpr detail::Seconds kLongestPollingPause{1e-3};

/// Autograd, through which DDP's errors pass, keeps the type only of one that is Python's already.
std::exception_ptr as_python_error(const std::exception_ptr& failure) {
  const py::gil_scoped_acquire held;
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    set_python_error(error);
  } catch (...) {
    return failure;
  }
  python_error error;
  error.persist();
  return std::make_exception_ptr(std::move(error));
}

std::vector<c10::Device> unless_cpu(at::Device device) {
  return device.is_cpu() ? std::vector<c10::Device>() : std::vector{device};
}

}  // namespace

TorchWork::TorchWork(c10d::OpType type, Transfer transfer, std::chrono::milliseconds timeout)
    : c10d::Work(transfer.group.rank(), type),
      transfer_(std::move(transfer)),
      timeout_(timeout),
      in_inference_mode_(c10::InferenceMode::is_enabled()),
      future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       unless_cpu(transfer_.device))) {}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  const ReleasedGil released;
  if (timeout <= kNoTimeout) timeout = timeout_;
  if (timeout > kNoTimeout) await_end(timeout);
  if (transfer_.device.is_cpu()) {
    for (const detail::WorkPtr& part : transfer_.parts) part->wait();
    complete();
  }
  future_->waitAndThrow();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  // A communication hook, such as PowerSGD's, may chain more collectives to it. On the completer's
  // thread they would mix with those of later buckets, in another order on each rank.
  const bool for_python_hook =
      PyGILState_Check() != 0 && torch::autograd::get_current_graph_task_id() != -1;
  if (for_python_hook && transfer_.device.is_cpu()) synchronize();
  return future_;
}

void TorchWork::await_end(std::chrono::milliseconds timeout) const {
  for (detail::Deadline deadline(timeout); !last_part().poll();) {
    if (deadline.has_passed()) {
      throw Error(detail::concat("timeout: rank ", transfer_.communicator->members().id(),
                                 " has waited ", detail::Seconds(timeout).count(), " s for ",
                                 transfer_.call.label, " at ", transfer_.call.place()));
    }
    transfer_.communicator->check_interrupt();
    deadline.pause(kLongestPollingPause);
  }
}

bool TorchWork::isCompleted() {
  const ReleasedGil released;
  try {
    if (!last_part().poll()) return false;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): wait() reports it.
  }
  complete();
  future_->wait();
  return true;
}

void TorchWork::run_epilogue() const {
  const c10::InferenceMode as_the_caller(in_inference_mode_);
  const at::NoGradGuard no_grad;
  for (const auto& step : transfer_.epilogue) step();
}

void TorchWork::complete() {
  if (claimed_.exchange(true)) return;
  try {
    for (const detail::WorkPtr& part : transfer_.parts) part->wait();
    run_epilogue();
  } catch (...) {
    return future_->setError(as_python_error(std::current_exception()));
  }
  transfer_.epilogue.clear();
  transfer_.received.clear();
  future_->markCompleted(transfer_.results);
}

void TorchWork::complete_on(c10::Stream stream) {
  claimed_ = true;
  const c10::impl::VirtualGuardImpl device(stream.device_type());
  if (stream != device.getStream(stream.device())) {
    for (const auto* tensors : {&transfer_.received, &transfer_.results}) {
      for (const at::Tensor& tensor : *tensors) {
        if (tensor.has_storage()) device.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
      }
    }
  }
  const c10::StreamGuard guard(stream);
  const detail::Comm& group = transfer_.group.state();
  for (const detail::WorkPtr& part : transfer_.parts) group.ordering().join(*part);
  // A device goes on after an abort. What the program reads then must not look like a result.
  if (const at::Tensor failed = group.failure_flag(at::kBool); failed.defined()) {
    for (const at::Tensor& tensor : transfer_.received) {
      if (tensor.is_floating_point() && tensor.element_size() > 1) {
        tensor.masked_fill_(failed, std::numeric_limits<double>::quiet_NaN());
      }
    }
  }
  run_epilogue();
  transfer_.epilogue.clear();
  transfer_.received.clear();
  future_->markCompleted(transfer_.results);
}

Completer::Completer() : process_(::getpid()), thread_(serve, bell_, queue_) {}

Completer::~Completer() {
  try {
    stop();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "allstep: warning: a process group did not stop: %s\n", error.what());
  }
}

void Completer::add(const TorchWorkPtr& work) {
  {
    const std::lock_guard lock(bell_->mutex);
    queue_->works.push_back(work);
  }
  work->last_part().then([bell = bell_](const std::exception_ptr& /*failure*/) {
    const std::lock_guard lock(bell->mutex);
    bell->rung.notify_one();
  });
}

std::deque<TorchWorkPtr> Completer::pending() const {
  const std::lock_guard lock(bell_->mutex);
  return queue_->works;
}

bool Completer::can_serve_caller() const {
  const std::lock_guard lock(bell_->mutex);
  return !queue_->stopped && std::this_thread::get_id() != thread_.get_id();
}

void Completer::serve(const std::shared_ptr<Bell>& bell, const std::shared_ptr<Queue>& queue) {
  for (;;) {
    std::unique_lock lock(bell->mutex);
    bell->rung.wait(lock, [&] {
      return queue->stopped ||
             (!queue->works.empty() && queue->works.front()->last_part().has_ended());
    });
    if (queue->stopped) return;
    const TorchWorkPtr work = queue->works.front();
    lock.unlock();
    work->complete();
    lock.lock();
    queue->works.pop_front();
    lock.unlock();  // Dropping the work may take Python's lock.
  }
}

void Completer::stop() {
  if (!thread_.joinable()) return;
  if (::getpid() != process_) return thread_.detach();
  {
    const std::lock_guard lock(bell_->mutex);
    queue_->stopped = true;
    bell_->rung.notify_one();
  }
  if (std::this_thread::get_id() == thread_.get_id()) return thread_.detach();
  const ReleasedGil released;
  thread_.join();
}

}  // namespace allstep::python
