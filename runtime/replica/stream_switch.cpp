#include "runtime/replica/stream_switch.h"

#include <algorithm>

#include "runtime/base/generators.h"
#include "runtime/data/default_seed.h"
#include "runtime/replica/rng_streams.h"

namespace allstep::detail {

StreamSwitch::StreamSwitch(Comm& group)
    : device_(group.connection.device), loops_(SamplersInUse::of(group).activity()) {
  loops_->on_pass = [this](PassEvent event) { on_pass(event); };
}

std::vector<at::Tensor> StreamSwitch::states() const { return default_generator_states(device_); }

void StreamSwitch::attach(RngStreams& streams) {
  streams_ = &streams;
  thread_ = std::this_thread::get_id();
  restore(Mode::Common);
}

void StreamSwitch::detach(const RngStreams& streams) {
  if (streams_ != &streams) return;
  watch_.reset();
  streams_ = nullptr;
}

void StreamSwitch::restore(Mode mode) {
  mode_ = mode;
  common_states_ = mode == Mode::Common ? states() : std::vector<at::Tensor>();
  state_at_first_dropout_.reset();
  watch_.reset();
  if (mode == Mode::Common && streams_ != nullptr) watch_.emplace([this] { before_dropout(); });
}

// Activation checkpointing puts the generators back, and must then get the same masks again.
void StreamSwitch::before_dropout() {
  if (mode_ != Mode::Common && !state_at_first_dropout_.defined()) return;
  const at::Tensor state = default_generator_states(at::kCPU)[0];
  if (mode_ != Mode::Common && !same_generator_state(state, state_at_first_dropout_)) return;
  state_at_first_dropout_ = state;
  mode_ = Mode::Own;
  streams_->start_own(/*phase=*/0);
}

void StreamSwitch::on_pass(PassEvent event) {
  if (streams_ == nullptr || std::this_thread::get_id() != thread_) return;
  if (event.opened && mode_ == Mode::Common) {
    common_states_ = states();
    mode_ = Mode::OwnInPass;
    return streams_->start_own(/*phase=*/0);
  }
  if (event.opened && mode_ == Mode::OwnInPass && loops_->open_passes == 1 && is_in_fixed_pass()) {
    return streams_->start_own(/*phase=*/0);  // As after a resume within such a pass.
  }
  if (loops_->open_passes > 0 || mode_ != Mode::OwnInPass) return;
  if (!common_states_.empty()) {  // A peek or an evaluation leaves no trace.
    set_default_generator_states(device_, common_states_);
  } else if (!event.has_unused_batch) {
    streams_->start_common();
    common_states_ = states();
  } else {
    return;
  }
  mode_ = Mode::Common;
}

bool StreamSwitch::has_drawn() const {
  return mode_ != Mode::Common ||
         !std::ranges::equal(states(), common_states_, same_generator_state);
}

bool StreamSwitch::begin_micro_batch() {
  if (mode_ == Mode::Common && has_drawn()) mode_ = Mode::Own;
  return mode_ != Mode::Common;
}

bool StreamSwitch::end_step(RngStreams& streams, bool any_rank_has_drawn) {
  watch_.reset();
  state_at_first_dropout_.reset();
  streams_ = &streams;
  thread_ = std::this_thread::get_id();
  if (!any_rank_has_drawn) return false;
  common_states_.clear();
  mode_ = loops_->open_passes > 0 ? Mode::OwnInPass : Mode::Own;
  return true;
}

}  // namespace allstep::detail
