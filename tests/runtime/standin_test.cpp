// The stand-in device catches what a GPU would punish.

#include "tests/standin/standin.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "runtime/comm/connection.h"
#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

using allstep::standin::Counter;

class Teeth : public testing::Test {
 protected:
  void SetUp() override {
    if (!allstep::standin::is_standin(device())) GTEST_SKIP() << "needs the stand-in device";
  }

  static c10::impl::VirtualGuardImpl streams() {
    return c10::impl::VirtualGuardImpl(device().type());
  }

  static c10::Event now_on(const c10::Stream& stream) {
    c10::Event event(device().type());
    event.record(stream);
    return event;
  }

  static std::int64_t host_waits_of(const std::function<void()>& action) {
    const Counter counter;
    action();
    return counter.host_waits();
  }

  static testing::AssertionResult lacks_a_wait(const std::function<void()>& action) {
    return throws(action, {"a stream wait is missing"});
  }
};

TEST_F(Teeth, AHostTensorMixedIntoABucketIsRefused) {
  Mlp model;
  allstep::Replica replica(world(), model);
  backward_on_share(replica, model, 0);
  const Tensor bucket = model["b1"].grad();
  const std::vector<std::string> mixed{"on the same device", "cpu"};
  EXPECT_TRUE(throws([&] { bucket.mul_(at::ones({19}, at::kDouble)); }, mixed));
  EXPECT_TRUE(throws([&] { at::_foreach_add_({bucket}, {bucket.cpu()}); }, mixed));
  EXPECT_TRUE(throws([&] { at::stack({bucket.sum(), at::ones({}, at::kDouble)}); }, mixed));
  EXPECT_TRUE(throws([&] { at::zeros({}, at::kDouble).add_(bucket.sum()); }, mixed));
  EXPECT_TRUE(near(bucket * at::full({}, 2, at::kDouble), bucket + bucket, 0));
  EXPECT_TRUE(near(bucket.index({at::arange(19)}), bucket, 0));
}

TEST_F(Teeth, TheHostCannotTouchItsMemory) {
  const Tensor tensor = normal({4}, 0);
  const volatile double* first = tensor.const_data_ptr<double>();
  EXPECT_DEATH((void)*first, "the host touched memory of the stand-in device");
  EXPECT_TRUE(near(at::from_blob(tensor.data_ptr(), {2}, on_device()), tensor.narrow(0, 0, 2), 0));
}

TEST_F(Teeth, AnItemInAStepIsAHostWait) {
  const auto waits_in_steps = [](bool looks) {
    Mlp model;
    allstep::Replica replica(world(), model);
    if (looks) model["b1"].register_hook([](const Tensor& gradient) { gradient.sum().item(); });
    const Tensor x = batch_of(0);
    return host_waits_of([&] {
      for (int step = 0; step < 3; ++step) replica.backward(model.loss(x), 1);
    });
  };
  EXPECT_EQ(waits_in_steps(true), waits_in_steps(false) + 3);
}

TEST_F(Teeth, WhatBlocksTheHostOnAGpuIsCounted) {
  const Tensor x = normal({5}, 0);
  const Tensor host = x.cpu();
  const Tensor positions = at::arange(2, on_device(at::kLong));
  EXPECT_EQ(host_waits_of([&] { x.cpu(); }), 1);
  EXPECT_EQ(host_waits_of([&] { host.to(device()); }), 1);
  EXPECT_EQ(host_waits_of([&] { host.copy_(x, /*non_blocking=*/true); }), 1);
  EXPECT_EQ(host_waits_of([&] { x.nonzero(); }), 1);
  EXPECT_EQ(host_waits_of([&] { x.index({x > 0}); }), 1);
  EXPECT_EQ(host_waits_of([&] { streams().getStream(device()).synchronize(); }), 1);
  EXPECT_EQ(host_waits_of([&] { now_on(streams().getStream(device())).synchronize(); }), 1);
  EXPECT_EQ(host_waits_of([&] { x.index({positions}).sum(); }), 0);
  EXPECT_EQ(host_waits_of([&] { x.copy_(host.pin_memory(), /*non_blocking=*/true); }), 0);
  EXPECT_EQ(host_waits_of([&] { world().all_reduce(x); }), 0);
}

TEST_F(Teeth, ACopyToPinnedMemoryArrivesOnlyOnceTheHostHasSeenItEnd) {
  const Tensor x = normal({5}, 0);
  const Tensor pinned = at::zeros({5}, at::dtype(at::kDouble).pinned_memory(true));
  const Counter counter;
  pinned.copy_(x, /*non_blocking=*/true);
  const c10::Event copied = now_on(streams().getStream(device()));
  EXPECT_TRUE(pinned.isnan().all().item<bool>());
  EXPECT_TRUE(copied.query());
  EXPECT_EQ(counter.host_waits(), 0);
  EXPECT_TRUE(near(pinned, x, 0));
}

/// Leaves out the stream wait before each collective, or the one after it.
class Forgetful : public allstep::detail::StreamSync {
 public:
  Forgetful(std::shared_ptr<const StreamSync> right, const c10::Stream& idle, bool before)
      : right_(std::move(right)), idle_(idle), before_(before) {}

  bool asynchronous() const override { return true; }
  allstep::detail::Stream current_stream() const override {
    const c10::OptionalStreamGuard elsewhere(before_ ? std::optional(idle_) : std::nullopt);
    return right_->current_stream();
  }
  void join(allstep::detail::Work& work) const override {
    if (before_) right_->join(work);
  }

 private:
  std::shared_ptr<const StreamSync> right_;
  c10::Stream idle_;
  bool before_;
};

TEST_F(Teeth, AWaitDroppedBeforeOrAfterACollectiveIsCaught) {
  for (const bool before : {true, false}) {
    allstep::detail::Connection connection = allstep::detail::connect({});
    connection.stream_sync = std::make_shared<Forgetful>(connection.stream_sync,
                                                         streams().getNewStream(device()), before);
    const allstep::Group group(std::move(connection));
    const Tensor x = normal({8}, 0) * 2;
    // A rank may also hear of its peer's failure first, and that message tells the cause too.
    EXPECT_TRUE(lacks_a_wait([&] {
      group.all_reduce(x);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));  // It has ended by now.
      x.add_(1);
    })) << before;
    world().barrier();
  }
}

TEST_F(Teeth, AWaitDroppedBetweenTwoStreamsIsCaught) {
  const c10::Stream main = streams().getStream(device());
  const c10::Stream side = streams().getNewStream(device());
  const Tensor x = normal({8}, 0) * 2;
  {
    const c10::StreamGuard guard(side);
    EXPECT_TRUE(lacks_a_wait([&] { x.sum(); }));
    now_on(main).block(side);
    x.narrow(0, 0, 4).sum();
  }
  EXPECT_NO_THROW(x.sum());
  EXPECT_NO_THROW(x.narrow(0, 4, 4).zero_());
  EXPECT_TRUE(lacks_a_wait([&] { x.zero_(); }));
  now_on(side).block(main);
  EXPECT_NO_THROW(x.zero_());
}

TEST_F(Teeth, MemoryFreedWhileAnotherStreamUsesItIsCaughtUnlessThatWasRecorded) {
  const c10::Stream side = streams().getNewStream(device());
  const auto reuse = [&](bool records) {
    Tensor x = at::ones({1000}, on_device());
    now_on(streams().getStream(device())).block(side);
    {
      const c10::StreamGuard guard(side);
      x.add_(1);
    }
    if (records) streams().recordDataPtrOnStream(x.storage().data_ptr(), side);
    x.reset();
    at::ones({1000}, on_device());
  };
  EXPECT_NO_THROW(reuse(true));
  EXPECT_TRUE(lacks_a_wait([&] { reuse(false); }));
  side.synchronize();
}

TEST_F(Teeth, BackwardRunsOnAutogradsDeviceThread) {
  const Tensor x = normal({2}, 0).requires_grad_();
  std::thread::id thread = std::this_thread::get_id();
  x.register_hook([&](const Tensor& /*gradient*/) { thread = std::this_thread::get_id(); });
  x.sum().backward();
  EXPECT_NE(thread, std::this_thread::get_id());
}

TEST_F(Teeth, ListsOfLikeTensorsAreOneLaunchAndViewsNone) {
  const std::vector<Tensor> list{normal({4, 4}, 0), normal({3}, 1), normal({5}, 2)};
  const std::vector<Tensor> strided{list[0].select(1, 0), list[1], list[2]};
  const Tensor step = at::ones({}, on_device(at::kFloat));
  const Counter counter;
  at::empty_like(list[0].t().narrow(0, 0, 2));
  at::_foreach_mul_(list, 2);
  at::_foreach_norm(list);
  at::_fused_adamw_(list, list, list, list, {}, {step, step, step}, 0.1, 0.9, 0.99, 0, 1e-8, false,
                    false, step, step);
  EXPECT_EQ(counter.launches(), 3);
  at::_foreach_mul_(strided, 2);
  EXPECT_EQ(counter.launches(), 3 + 3);
  EXPECT_EQ(counter.operators().at("aten::_foreach_mul_"), 1);
}

TEST_F(Teeth, RandomNumbersFollowFromSeedAndOffset) {
  at::Generator generator = at::globalContext().defaultGenerator(device());
  const auto draw = [] { return at::dropout(at::ones({64}, on_device()), 0.5, true); };
  torch::manual_seed(3);
  const Tensor first = draw();
  const Tensor state = generator.get_state();
  const std::uint64_t offset = generator.get_offset();
  const Tensor second = draw();
  EXPECT_FALSE(second.equal(first));
  generator.set_offset(offset);
  EXPECT_TRUE(draw().equal(second));
  generator.set_current_seed(3 + (std::uint64_t{1} << 40));
  EXPECT_FALSE(draw().equal(first));
  generator.set_state(state);
  EXPECT_TRUE(draw().equal(second));
  EXPECT_TRUE(throws([] { at::rand({1}, at::detail::createCPUGenerator(), on_device()); },
                     {"device type for generator"}));
}

TEST_F(Teeth, AHalfCannotBeFilledWithMoreThanItHolds) {
  EXPECT_TRUE(throws([] { at::full({}, 65536.0, on_device(at::kHalf)); }, {"overflow"}));
}

TEST_F(Teeth, AHostWaitOrAnotherThreadsQuerySpoilsACapture) {
  const Tensor x = normal({2}, 0);
  const c10::Event event = now_on(streams().getStream(device()));
  const auto survives = [](const std::function<void()>& action) {
    allstep::standin::GraphCapture capture;
    std::jthread([&] { (void)throws(action, {}); }).join();
    return capture.end();
  };
  EXPECT_TRUE(survives([&] { x.add_(1); }));
  EXPECT_FALSE(survives([&] { x.cpu(); }));
  EXPECT_FALSE(survives([&] { event.query(); }));
}

template <typename Recurrent>
void expect_like_on_cpus() {
  Recurrent ours(3, 4);
  ours->to(at::kDouble);
  const Recurrent theirs(std::dynamic_pointer_cast<typename Recurrent::Impl>(ours->clone()));
  ours->to(device());
  const Tensor x = normal({5, 2, 3}, 0);
  std::get<0>(ours->forward(x)).square().sum().backward();
  std::get<0>(theirs.ptr()->forward(x.cpu())).square().sum().backward();
  EXPECT_TRUE(same_gradients(*ours, *theirs));
}

TEST_F(Teeth, FusedRecurrentCellsEqualTheCpus) {
  expect_like_on_cpus<torch::nn::LSTM>();
  expect_like_on_cpus<torch::nn::GRU>();
}

}  // namespace
}  // namespace testing_allstep
