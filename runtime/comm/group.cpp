#include <ATen/ops/empty.h>
#include <allstep/group.h>

#include <new>

#include "collectives/stacks/reporter.h"
#include "common/status_channel.h"
#include "common/text.h"
#include "runtime/comm/answers.h"
#include "runtime/comm/comm.h"
#include "runtime/comm/tensor_buffer.h"

namespace allstep {
namespace detail {
Comm::~Comm() {
  // To close it would wait for the rank's threads, and tell its peers that it has left.
  if (is_forked()) static_cast<void>(new (std::nothrow) Connection(std::move(connection)));
}

void Comm::blame(int global_rank) {
  has_blamed_ = true;
  StatusChannel().blame(global_rank, BlameReason::Failed);
}

void Comm::withdraw_blame() {
  if (std::exchange(has_blamed_, false)) StatusChannel().recovered();
}

void Comm::throw_if_failed() const {
  tensors().throw_if_failed();
  if (&host() != &tensors()) host().throw_if_failed();
}

at::Tensor Comm::failure_flag(at::ScalarType type) const {
  if (connection.device.is_cpu() || tensors().size() == 1) return {};
  const at::Tensor flag = at::empty({}, at::dtype(type).device(connection.device));
  const bool written =
      tensors().write_failure_flag(buffer_of(flag), stream_sync().current_stream());
  return written ? flag : at::Tensor();
}

void Comm::refuse_capture(const Call& call) const {
  if (!stream_sync().capturing()) return;
  throw Error(concat(
      "the call at ", call.place(),
      " cannot be captured in a CUDA graph: a replay "
      "would skip the part of it that runs on the host. Keep allstep's calls outside the capture, "
      "and graph the model alone, with torch.compile(model, mode=\"reduce-overhead\") or "
      "torch.cuda.make_graphed_callables"));
}

Regrouped Comm::regroup(const std::exception_ptr& failure) {
  if (!is_elastic()) {
    if (failure) std::rethrow_exception(failure);
    throw Error("only the whole group of a job with --min-ranks can change its ranks");
  }
  const std::shared_ptr<Membership> membership = connection.membership;
  Regrouped result = membership->regroup(connection, failure, interrupt_check_);
  set_interrupt_check(interrupt_check_);
  has_blamed_ = false;
  StatusChannel().recovered();
  return result;
}

void Comm::wait(const WorkPtr& work) {
  profiler.time_wait([&] { work->wait(); });
}

void Comm::join(const WorkPtr& work) {
  profiler.time_wait([&] { stream_sync().join(*work); });
}

void Comm::set_interrupt_check(const std::function<void()>& check) {
  interrupt_check_ = check;
  host().set_interrupt_check(check);
  tensors().set_interrupt_check(check);
}

}  // namespace detail

Group::Group(detail::Connection connection)
    : state_(std::make_shared<detail::Comm>(std::move(connection))) {}

int Group::rank() const { return state_->host().rank(); }
int Group::size() const { return state_->host().size(); }
int Group::local_rank() const { return state_->connection.local_rank; }
int Group::local_size() const { return state_->connection.local_size; }
at::Device Group::device() const { return state_->connection.device; }
std::string_view Group::backend() const { return state_->tensors().backend(); }
bool Group::joining() const { return state_->is_joining(); }

void Group::barrier(const Call& call) const {
  state_->refuse_capture(call);
  state_->wait(state_->host().barrier(call));
}

bool Group::any(bool flag, const Call& call) const {
  state_->refuse_capture(call);
  const detail::Answers::Question question(*state_, "any", call);
  const bool own = state_->reduce<std::uint8_t>({flag}, ReduceOp::Max, call)[0] != 0;
  const bool job_differs = question.is_recorded() && question.settle(own ? "yes" : "no");
  return own != job_differs;
}

void Group::extend_timeout(std::chrono::duration<double> extra) const {
  detail::stacks::expect_long_work(extra);
  state_->host().extend_timeout(extra);
  if (&state_->tensors() != &state_->host()) state_->tensors().extend_timeout(extra);
  if (state_->is_elastic()) state_->membership().extend_timeout(extra);
}

std::chrono::duration<double> Group::time_waited() const {
  return detail::Seconds(state_->profiler.seconds_waited());
}

}  // namespace allstep
