#include "runtime/comm/device_timer.h"

#include <gtest/gtest.h>

namespace allstep::detail {
namespace {

/// A device whose one stream is as far behind the host as the test says. The stand-in device cannot
/// show that: it runs each operator at once.
struct LaggingDevice final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::XLA> {
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    EXPECT_EQ(flag, c10::EventFlag::BACKEND_DEFAULT);
    if (*event == nullptr) *event = &events.emplace_back();
    time_of(*event) = queued_ms;
  }
  bool queryEvent(void* event) const override { return time_of(event) <= done_ms; }
  void synchronizeEvent(void* event) const override {
    ++waits;
    done_ms = time_of(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    EXPECT_TRUE(queryEvent(end));
    return time_of(end) - time_of(start);
  }
  static double& time_of(void* event) { return *static_cast<double*>(event); }

  double queued_ms = 0;
  mutable double done_ms = 0;
  mutable int waits = 0;
  mutable std::deque<double> events;
};

TEST(DeviceTimer, GoesByTheDeviceAndWaitsOnlyWhenAsked) {
  LaggingDevice device;
  const c10::impl::DeviceGuardImplRegistrar registration(device.type(), &device);
  DeviceTimer timer({device.type(), 0});
  for (int step = 0; step < 100; ++step) {
    device.done_ms = device.queued_ms - 1500;
    c10::Event begun = timer.begin();
    device.queued_ms += 250;
    timer.end(std::move(begun), 8);
    device.queued_ms += 750;  // An evaluation, say.
  }
  EXPECT_EQ(device.waits, 0);
  EXPECT_LE(device.events.size(), 8);
  EXPECT_EQ(timer.finished().seconds, 98 * 0.25);
  EXPECT_EQ(timer.finished().items, 98 * 8);
  EXPECT_EQ(timer.wait().seconds, 25);
  EXPECT_EQ(timer.wait().items, 800);
}

}  // namespace
}  // namespace allstep::detail
