#include "python/core/torch_work.h"

#include <ATen/core/grad_mode.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <limits>
#include <utility>

#include "common/deadline.h"
#include "common/text.h"
#include "python/core/convert.h"
#include "python/core/signals.h"
#include "runtime/api/internal.h"

namespace allstep::python {
namespace {

constexpr detail::Seconds kLongestPollingPause{1e-3};
/// How many elements of a void result become NaN.
constexpr std::int64_t kMostSpoilt = 1 << 14;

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

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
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

// The caller's stream has not waited, so the allocator has to.
TorchWork::~TorchWork() {
  if (!side_stream_) return;
  const c10::impl::VirtualGuardImpl device(side_stream_->device_type());
  for (const auto* tensors : {&transfer_.received, &transfer_.results}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.has_storage())
        device.recordDataPtrOnStream(tensor.storage().data_ptr(), *side_stream_);
    }
  }
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  const ReleasedGil released;
  const LastWait last_wait;
  if (timeout <= kNoTimeout) timeout = timeout_;
  if (timeout > kNoTimeout) await_end(timeout);
  if (!transfer_.device.is_cpu()) {
    join_on_device();
    return true;
  }
  for (const detail::WorkPtr& part : transfer_.parts) transfer_.group.state().wait(part);
  complete();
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

// A device goes on after an abort, and what the program reads then must not look like a result.
// The watchdog's warning comes first, and the next call throws. A pass over a large result would
// cost as much as its transfer, so only a sample becomes NaN, which any sum or product spreads.
void TorchWork::spoil_if_void() const {
  at::Tensor failed;
  for (const at::Tensor& received : transfer_.received) {
    const at::Tensor tensor = received.is_complex() ? at::view_as_real(received) : received;
    if (!tensor.is_floating_point() || tensor.element_size() == 1 || tensor.numel() == 0) continue;
    if (!failed.defined()) failed = transfer_.group.state().failure_flag(at::kBool);
    if (!failed.defined()) return;
    const std::int64_t step = (tensor.numel() + kMostSpoilt - 1) / kMostSpoilt;
    tensor.view(-1)
        .slice(0, 0, tensor.numel(), step)
        .masked_fill_(failed, std::numeric_limits<double>::quiet_NaN());
  }
}

void TorchWork::complete_on(c10::Stream stream) {
  claimed_ = true;
  callers_stream_ = current_stream(transfer_.device);
  if (stream != callers_stream_) side_stream_ = stream;
  const c10::StreamGuard guard(stream);
  for (const detail::WorkPtr& part : transfer_.parts)
    transfer_.group.state().stream_sync().join(*part);
  spoil_if_void();
  run_epilogue();
  transfer_.epilogue.clear();
  if (side_stream_) {
    side_stream_done_.emplace(stream.device_type()).record(stream);
  } else {
    transfer_.received.clear();
  }
  future_->markCompleted(transfer_.results);
}

// Waiting for the future would record the stream with the allocator, which then cannot reuse the
// tensors until the host has seen the device get that far. FSDP2 counts on reusing them at once.
void TorchWork::join_on_device() {
  // The epilogue has allocated a sparse result's parts, on its own stream.
  if (current_stream(transfer_.device) != callers_stream_ ||
      std::ranges::any_of(transfer_.results, &at::Tensor::is_sparse)) {
    return future_->waitAndThrow();
  }
  std::vector<at::Tensor> released;  // Dropped last, outside the lock.
  const std::lock_guard lock(mutex_);
  if (!side_stream_) return;
  side_stream_done_.value().block(callers_stream_.value());
  for (const detail::WorkPtr& part : transfer_.parts)
    transfer_.group.state().stream_sync().join(*part);
  side_stream_.reset();
  released.swap(transfer_.received);
}

Completer::Completer() : process_(::getpid()), thread_(serve, wakeup_, queue_) {}

Completer::~Completer() {
  try {
    stop();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "allstep: warning: a process group did not stop: %s\n", error.what());
  }
}

void Completer::add(const TorchWorkPtr& work) {
  {
    const std::lock_guard lock(wakeup_->mutex);
    queue_->works.push_back(work);
  }
  work->last_part().then([wakeup = wakeup_](const std::exception_ptr& /*failure*/) {
    const std::lock_guard lock(wakeup->mutex);
    wakeup->rung.notify_one();
  });
}

std::deque<TorchWorkPtr> Completer::pending() const {
  const std::lock_guard lock(wakeup_->mutex);
  return queue_->works;
}

bool Completer::can_serve_caller() const {
  const std::lock_guard lock(wakeup_->mutex);
  return !queue_->stopped && std::this_thread::get_id() != thread_.get_id();
}

void Completer::serve(const std::shared_ptr<Wakeup>& wakeup, const std::shared_ptr<Queue>& queue) {
  for (;;) {
    std::unique_lock lock(wakeup->mutex);
    wakeup->rung.wait(lock, [&] {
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
    const std::lock_guard lock(wakeup_->mutex);
    queue_->stopped = true;
    wakeup_->rung.notify_one();
  }
  if (std::this_thread::get_id() == thread_.get_id()) return thread_.detach();
  const ReleasedGil released;
  thread_.join();
}

}  // namespace allstep::python
