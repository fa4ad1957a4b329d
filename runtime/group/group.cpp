#include <ATen/ops/empty.h>
#include <allstep/group.h>

#include "common/text.h"
#include "runtime/group/group_state.h"
#include "runtime/group/interrupt.h"
#include "runtime/group/tensor_buffer.h"
#include "runtime/tools/device_timer.h"

namespace allstep {
namespace detail {
namespace {

template <typename Action>
void timed(GroupState& group, const Action& action) {
  std::optional<c10::Event> on_device;
  if (group.wait_timer) on_device = group.wait_timer->begin();
  const auto begin = Timeline::Clock::now();
  action();
  if (on_device) group.wait_timer->end(std::move(*on_device));
  group.seconds_waited += Seconds(Timeline::Clock::now() - begin).count();
}

/// Runs `start(communicator, buffer)` on the communicator that serves the tensor's device.
template <typename Start>
void in_place(GroupState& group, const at::Tensor& tensor, const Call& call, const Start& start) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw Error(concat("the collective at ", call.place(), " needs a dense tensor"));
  }
  group.refuse_capture(call);
  const bool on_device = tensor.device() == group.connection.device;
  if (!on_device && !tensor.is_cpu()) {
    throw Error(concat("the tensor of the collective at ", call.place(), " is on ", tensor.device(),
                       ", but rank ", group.host().members().id(), " uses ",
                       group.connection.device));
  }
  const at::Tensor target = tensor.detach();
  const at::Tensor dense = target.contiguous();
  if (on_device) {
    group.join(start(group.tensors(), buffer_of(dense, {group.ordering().current_stream()})));
  } else {
    group.wait(start(group.host(), buffer_of(dense)));
  }
  if (!dense.is_same(target)) target.copy_(dense);
}

}  // namespace

void GroupState::throw_if_failed() const {
  tensors().throw_if_failed();
  if (&host() != &tensors()) host().throw_if_failed();
}

at::Tensor GroupState::failure_flag(at::ScalarType type) const {
  if (!ordering().asynchronous() || tensors().size() == 1) return {};
  const at::Tensor flag = at::empty({}, at::dtype(type).device(connection.device));
  const bool written = tensors().write_failure_flag(buffer_of(flag), ordering().current_stream());
  return written ? flag : at::Tensor();
}

void GroupState::refuse_capture(const Call& call) const {
  if (!ordering().capturing()) return;
  throw Error(concat(
      "the call at ", call.place(),
      " cannot be captured in a CUDA graph: a replay "
      "would skip the part of it that runs on the host. Keep allstep's calls outside the capture, "
      "and graph the model alone, with torch.compile(model, mode=\"reduce-overhead\") or "
      "torch.cuda.make_graphed_callables"));
}

void GroupState::wait(const WorkPtr& work) {
  timed(*this, [&] { work->wait(); });
}

void GroupState::join(const WorkPtr& work) {
  timed(*this, [&] { ordering().join(*work); });
}

void set_interrupt_check(const Group& group, const std::function<void()>& check) {
  group.state().host().set_interrupt_check(check);
  group.state().tensors().set_interrupt_check(check);
}

}  // namespace detail

using detail::Buffer;
using detail::Communicator;

Group Group::from_environment(const GroupOptions& options) {
  return Group(detail::connect(options));
}

Group::Group(detail::Connection connection)
    : state_(std::make_shared<detail::GroupState>(std::move(connection))) {}

int Group::rank() const { return state_->host().rank(); }
int Group::size() const { return state_->host().size(); }
int Group::local_rank() const { return state_->connection.local_rank; }
int Group::local_size() const { return state_->connection.local_size; }
at::Device Group::device() const { return state_->connection.device; }
std::string_view Group::backend() const { return state_->tensors().backend(); }

void Group::all_reduce(const at::Tensor& tensor, ReduceOp op, const Call& call) const {
  if (tensor.defined() && !detail::data_type_of(tensor.scalar_type())) {
    throw Error(detail::concat("all_reduce at ", call.place(), " cannot reduce ",
                               tensor.scalar_type(), " tensors: convert them first"));
  }
  detail::in_place(*state_, tensor, call, [&](Communicator& communicator, Buffer buffer) {
    return communicator.all_reduce(std::move(buffer), op, call);
  });
}

void Group::broadcast(const at::Tensor& tensor, int root, const Call& call) const {
  detail::in_place(*state_, tensor, call, [&](Communicator& communicator, Buffer buffer) {
    return communicator.broadcast(std::move(buffer), root, call);
  });
}

at::Tensor Group::all_gather(const at::Tensor& tensor, const Call& call) const {
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape.insert(shape.begin(), size());
  at::Tensor all = tensor.new_empty(shape);
  all[rank()].copy_(tensor.detach());
  detail::in_place(*state_, all, call, [&](Communicator& communicator, Buffer buffer) {
    return communicator.all_gather(std::move(buffer), call);
  });
  return all;
}

void Group::barrier(const Call& call) const { state_->wait(state_->host().barrier(call)); }

bool Group::any(bool flag, const Call& call) const {
  return state_->reduce<std::uint8_t>({flag}, ReduceOp::Max, call)[0] != 0;
}

void Group::extend_timeout(std::chrono::duration<double> extra) const {
  state_->host().extend_timeout(extra);
  if (&state_->tensors() != &state_->host()) state_->tensors().extend_timeout(extra);
}

std::chrono::duration<double> Group::time_waited() const {
  return detail::Seconds(state_->seconds_waited);
}

}  // namespace allstep
