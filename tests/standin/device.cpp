#include "tests/standin/device.h"

#include <c10/util/Exception.h>

namespace allstep::standin {
namespace {

void refuse_during_capture(Capture& capture) {
  TORCH_CHECK(!capture.forbids_call(), "operation not permitted when stream is capturing");
}

}  // namespace

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

void Capture::begin(int stream) {
  valid_ = true;
  stream_ = stream;
}

bool Capture::end() {
  stream_ = -1;
  return valid_;
}

bool Capture::forbids_call() {
  if (stream_ < 0) return false;
  valid_ = false;
  return true;
}

void Device::wait_for(const Moment& moment) {
  refuse_during_capture(capture);
  ++host_waits;
  moment.await();
  host_has_seen(moment);
}

bool Device::query(const Moment& moment) {
  refuse_during_capture(capture);
  if (!moment.has_passed()) return false;
  host_has_seen(moment);
  return true;
}

void Device::host_has_seen(const Moment& moment) {
  pinned.deliver(streams.host_has_seen(moment.clock));
}

Device& device() {
  static auto* const instance = new Device;
  return *instance;
}

}  // namespace allstep::standin

// What standin.h and support/standin.py call.
extern "C" {

using allstep::standin::device;

std::int64_t allstep_standin_launches() { return device().launches.count(); }
const char* allstep_standin_launch_name(std::int64_t number) {
  return device().launches.name(number);
}
std::int64_t allstep_standin_host_waits() { return device().host_waits; }
std::int64_t allstep_standin_bytes_moved() { return device().bytes_moved; }
void allstep_standin_add_graphs(int count) { device().graphs += count; }
void allstep_standin_begin_capture() {
  device().capture.begin(allstep::standin::this_thread().stream);
}
bool allstep_standin_end_capture() { return device().capture.end(); }
}
