#include <ATen/ops/empty.h>
#include <allstep/group.h>

#include <new>

#include "common/status_channel.h"
#include "common/text.h"
#include "runtime/group/group_state.h"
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
  group.samplers.begin_wait();
  action();
  group.samplers.end_wait();
  if (on_device) group.wait_timer->end(std::move(*on_device));
  group.seconds_waited += Seconds(Timeline::Clock::now() - begin).count();
}

}  // namespace

GroupState::~GroupState() {
  // To close it would wait for the rank's threads, and tell its peers that it has left.
  if (is_forked()) static_cast<void>(new (std::nothrow) Connection(std::move(connection)));
}

void GroupState::blame(int id) {
  has_blamed = true;
  StatusChannel().blame(id, BlameReason::Failed);
}

void GroupState::withdraw_blame() {
  if (std::exchange(has_blamed, false)) StatusChannel().recovered();
}

void GroupState::throw_if_failed() const {
  tensors().throw_if_failed();
  if (&host() != &tensors()) host().throw_if_failed();
}

at::Tensor GroupState::failure_flag(at::ScalarType type) const {
  if (connection.device.is_cpu() || tensors().size() == 1) return {};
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

void GroupState::set_interrupt_check(const std::function<void()>& check) {
  interrupt_check = check;
  host().set_interrupt_check(check);
  tensors().set_interrupt_check(check);
}

}  // namespace detail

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
bool Group::joining() const { return state_->is_joining(); }

void Group::barrier(const Call& call) const {
  state_->refuse_capture(call);
  state_->wait(state_->host().barrier(call));
}

bool Group::any(bool flag, const Call& call) const {
  state_->refuse_capture(call);
  return state_->reduce<std::uint8_t>({flag}, ReduceOp::Max, call)[0] != 0;
}

void Group::extend_timeout(std::chrono::duration<double> extra) const {
  state_->host().extend_timeout(extra);
  if (&state_->tensors() != &state_->host()) state_->tensors().extend_timeout(extra);
  if (state_->is_elastic()) state_->connection.membership->extend_timeout(extra);
}

std::chrono::duration<double> Group::time_waited() const {
  return detail::Seconds(state_->seconds_waited);
}

}  // namespace allstep
