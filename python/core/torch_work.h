#pragma once

#include <ATen/core/ivalue.h>
#include <allstep/group.h>
#include <c10/core/Event.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "collectives/communicator.h"

// How the calls of the torch.distributed backend end.
namespace allstep::python {

/// The collectives that one call has started, and what turns their outcome into its results.
struct Transfer {
  Group group;
  std::shared_ptr<detail::Communicator> communicator;
  at::Device device;
  Call call;
  std::vector<at::Tensor> results;
  std::vector<detail::WorkPtr> parts;
  std::vector<at::Tensor> received;  ///< The contiguous memory that the parts write to.
  std::vector<std::function<void()>> epilogue;
};

/// One call of torch.distributed.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(c10d::OpType type, Transfer transfer, std::chrono::milliseconds timeout);
  ~TorchWork() override;

  /// On a device, the current stream waits in place of the caller, unless there is a timeout.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  bool isCompleted() override;
  bool isSuccess() const override { return !future_->hasError(); }
  std::exception_ptr exception() const override { return future_->exception_ptr(); }
  std::vector<at::Tensor> result() override { return transfer_.results; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  /// For a device. Queues the epilogue on `stream`, and completes the future with an event there.
  void complete_on(c10::Stream stream);
  /// For the host. The first thread to call it waits, and gives the future its result or error.
  void complete();

  detail::Work& last_part() const { return *transfer_.parts.back(); }

 private:
  void await_end(std::chrono::milliseconds timeout) const;
  void run_epilogue() const;
  void spoil_if_void() const;
  void join_on_device();

  Transfer transfer_;
  std::chrono::milliseconds timeout_;
  bool in_inference_mode_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::atomic<bool> claimed_ = false;

  std::optional<c10::Stream> callers_stream_;
  /// Set from an asynchronous call on a device until the caller's stream has waited for it.
  std::optional<c10::Stream> side_stream_;
  std::optional<c10::Event> side_stream_done_;
};

using TorchWorkPtr = c10::intrusive_ptr<TorchWork>;

/// A thread that completes the host's asynchronous calls in order. A future's callbacks may run
/// Python and wait for collectives, which a communicator's own threads must not do.
class Completer {
 public:
  Completer();
  Completer(const Completer&) = delete;
  Completer& operator=(const Completer&) = delete;
  ~Completer();

  void add(const TorchWorkPtr& work);
  std::deque<TorchWorkPtr> pending() const;
  /// False after stop(), and for a callback, whose own call would have to wait for its return.
  bool can_serve_caller() const;
  /// Abandons the calls that have not ended.
  void stop();

 private:
  /// Communicators wake it, and must not come to own a call, which owns them.
  struct Wakeup {
    std::mutex mutex;
    std::condition_variable rung;
  };
  struct Queue {
    std::deque<TorchWorkPtr> works;
    bool stopped = false;
  };

  static void serve(const std::shared_ptr<Wakeup>& wakeup, const std::shared_ptr<Queue>& queue);

  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  pid_t process_;
  std::thread thread_;
};

}  // namespace allstep::python
