// What every backend must do when a rank disagrees, is late or is lost. These need three ranks.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <thread>

#include "common/deadline.h"
#include "common/status_channel.h"
#include "common/text.h"
#include "tests/collectives/expect_error.h"
#include "tests/collectives/rig.h"

namespace allstep::test {
namespace {

using detail::concat;
using detail::Stopwatch;
using detail::WorkPtr;

/// Far below the timeout of those tests that use it, but with room for a loaded machine.
constexpr Seconds kPromptly{5};
constexpr Seconds kShortTimeout{1.5};

std::string caused_by(int culprit) { return concat("(caused by rank ", culprit, ')'); }

class Faults : public RankTest {
 protected:
  void SetUp() override { ASSERT_EQ(size(), 3); }

  void open(Seconds timeout = Seconds(60)) {
    rig_.reset();
    rig_ = connect(timeout);
    communicator().barrier()->wait();
    meet();
  }
  void close() { rig_.reset(); }
  Communicator& communicator() { return rig_->communicator(); }

  Buffer zeros(std::size_t count, DataType type = DataType::Float32) {
    return rig_->upload(Bytes(count * size_of(type), '\0'), type);
  }
  WorkPtr sum(std::size_t count = 6, const Call& call = {"gradients"}) {
    return communicator().all_reduce(zeros(count), ReduceOp::Sum, call);
  }

  /// Rank 1 makes the `odd` call, and the others the `usual` one.
  void expect_table(const std::function<WorkPtr()>& usual, const std::string& usual_row,
                    const std::function<WorkPtr()>& odd, const std::string& odd_row) {
    open();
    const Stopwatch clock;
    expect_error<MismatchError>(
        [&] {
          (rank() == 1 ? odd : usual)()->wait();
          // NCCL combines calls of one size, and the news comes a moment later.
          while (communicator().backend() == "nccl" && clock.waited() < kPromptly) {
            communicator().barrier()->wait();
            std::this_thread::sleep_for(Seconds(0.01));
          }
        },
        {concat("ranks 0, 2: #2 ", usual_row), concat("rank 1: #2 ", odd_row), "faults_test.cpp:"});
    EXPECT_LT(clock.waited(), kPromptly);
    EXPECT_THROW(communicator().barrier()->wait(), MismatchError);
    meet();
  }

  void expect_loss_of(int lost) {
    const Stopwatch clock;
    expect_error<PeerError>([&] { sum(300'000)->wait(); },
                            {concat("rank ", lost), caused_by(lost), "\"gradients\" at "});
    EXPECT_LT(clock.waited(), kPromptly);
    std::cout << "rank " << lost << " was named after " << clock.waited().count() << " s\n";
  }

  /// The victim never comes back, so such a test is the last of its run.
  void kill_rank(int victim, bool leaves_a_child) {
    open();
    const auto store = open_store("survivors");
    if (rank() == victim) {
      if (leaves_a_child && ::fork() == 0) {
        ::sleep(2 * kPromptly.count());
        ::_exit(0);
      }
      ::raise(SIGKILL);
    }
    expect_loss_of(victim);
    store->set(concat(rank()), "");
    store->get(concat(3 - victim - rank()), 0);
  }

  void stop_rank(int victim, bool inside_the_collective) {
    open(kShortTimeout);
    const pid_t process = std::stoi(meet(std::to_string(::getpid()))[victim]);
    const auto store = open_store("survivors");
    if (rank() == victim) {
      const WorkPtr work = inside_the_collective ? sum(3'000'000) : nullptr;
      std::this_thread::sleep_for(Seconds(0.2));  // Its peers can now tell that it has called.
      store->set("stopping", "");
      ::raise(SIGSTOP);
    } else {
      store->get("stopping", victim);
      std::this_thread::sleep_for(Seconds(0.1));
      const Stopwatch clock;
      expect_error<PeerError>([&] { sum(3'000'000)->wait(); }, {caused_by(victim)});
      EXPECT_GT(clock.waited(), kShortTimeout / 2);
      EXPECT_LT(clock.waited(), kShortTimeout + kPromptly);
      store->set(concat(rank()), "");
      store->get(concat(3 - victim - rank()), 0);
      ::kill(process, SIGCONT);
    }
    meet();
  }

 private:
  std::unique_ptr<Rig> rig_;
};

TEST_P(Faults, EachKindOfMismatchFailsAllRanksWithATable) {
  const auto usual = [&] { return sum(); };
  const std::string row = "all_reduce(sum) of 6 float32 \"gradients\" at ";
  expect_table(
      usual, row, [&] { return communicator().broadcast(zeros(6), 1); },
      "broadcast(root 1) of 6 float32");
  expect_table(usual, row, [&] { return communicator().barrier(); }, "barrier at ");
  expect_table(usual, row, [&] { return sum(900'000); }, "all_reduce(sum) of 900000 float32");
  expect_table(usual, row, [&] { return sum(0); }, "all_reduce(sum) of 0 float32");
  expect_table(
      usual, row,
      [&] {
        return communicator().all_reduce(zeros(6, DataType::Int32), ReduceOp::Sum, "gradients");
      },
      "all_reduce(sum) of 6 int32");
  expect_table(
      usual, row, [&] { return communicator().all_reduce(zeros(6), ReduceOp::Max, "gradients"); },
      "all_reduce(max) of 6 float32");
  expect_table(usual, row, [&] { return sum(6, "loss"); }, "all_reduce(sum) of 6 float32 \"loss\"");
  expect_table([&] { return communicator().broadcast(zeros(6), 0); }, "broadcast(root 0)",
               [&] { return communicator().broadcast(zeros(6), 1); }, "broadcast(root 1)");
}

TEST_P(Faults, ARankThatLeavesEarlyIsNamed) {
  for (const int leaver : {0, 2}) {
    open();
    rank() == leaver ? close() : expect_loss_of(leaver);
    meet();
  }
}

// In their last variants, TCP fails while it measures its link, and MPI with compressed messages.
TEST_P(Faults, ALargeFirstCollectiveNamesARankThatLeftOrCalledAnother) {
  for (const bool leaves : {true, false}) {
    auto rig = variants().back().connect(*open_store(concat("large-", leaves)), Seconds(60));
    const bool is_odd = rank() == 1;
    const Buffer buffer = rig->upload(Bytes(is_odd ? 4 : 2 << 20, '\0'), DataType::Float32);
    const auto reduce = [&] { rig->communicator().all_reduce(buffer, ReduceOp::Sum)->wait(); };
    meet();
    if (!leaves) {
      expect_error<MismatchError>(reduce, {"of 1 float32", "of 524288 float32"});
    } else if (is_odd) {
      rig.reset();
    } else {
      expect_error<PeerError>(reduce, {caused_by(1)});
    }
    meet();
  }
}

TEST_P(Faults, AFailureReachesPollsAndContinuationsAndTheLauncher) {
  detail::StatusListener launcher;
  ::setenv("ALLSTEP_STATUS", launcher.variable_for(rank()).c_str(), 1);
  open();
  ::unsetenv("ALLSTEP_STATUS");
  launcher.receive();  // What start-up has reported.
  const WorkPtr work = rank() == 2 ? nullptr : sum();
  meet();
  if (work) {
    const auto failed = std::make_shared<std::promise<bool>>();
    work->then([=](const std::exception_ptr& failure) { failed->set_value(failure != nullptr); });
    EXPECT_TRUE(failed->get_future().get());
    expect_error<PeerError>([&] { work->poll(); }, {caused_by(2)});
    expect_error<PeerError>([&] { communicator().throw_if_failed(); }, {caused_by(2)});
    const auto blame = launcher.receive().at(0).second.blame().value();
    EXPECT_EQ(blame.rank, 2);
    EXPECT_EQ(blame.reason, detail::BlameReason::Left);
  } else {
    close();
  }
  meet();
}

TEST_P(Faults, ASlowRankDrawsAWarningAndThenAnError) {
  open(kShortTimeout);
  std::string errors;
  testing::internal::CaptureStderr();
  if (rank() != 1) {
    try {
      sum()->wait();
    } catch (const PeerError& error) {
      EXPECT_EQ(error.rank(), 1);
      EXPECT_EQ(error.cause(), PeerError::Cause::TimedOut);
      errors = error.what();
    }
  }
  const std::string warnings = testing::internal::GetCapturedStderr();
  // The first to reach the deadline may end the other's wait.
  expect_mentions(detail::join(meet(errors)), {"timeout", "for rank 1 in #2", "ALLSTEP_TIMEOUT"});
  if (rank() != 1) {
    expect_mentions(errors, {caused_by(1)});
    expect_mentions(warnings, {"warning", "for rank 1 in #2 all_reduce", "faults_test.cpp:"});
  }
}

TEST_P(Faults, ExtendingTheTimeoutCoversOneLongPhase) {
  open(kShortTimeout);
  testing::internal::CaptureStderr();
  if (rank() == 0) {
    communicator().extend_timeout(Seconds(600));
    std::this_thread::sleep_for(kShortTimeout * 1.3);
  }
  EXPECT_NO_THROW(sum()->wait());
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  meet();
  if (rank() != 0) expect_error<PeerError>([&] { sum()->wait(); }, {caused_by(0)});
  meet();
}

TEST_P(Faults, TimeInWhichTheWaitersWereSuspendedDoesNotCount) {
  constexpr Seconds kTimeout{3};
  open(kTimeout);
  const std::vector<std::string> processes = meet(std::to_string(::getpid()));
  if (rank() == 2) {
    for (const auto& [signal, after] :
         {std::pair(SIGSTOP, Seconds(0.2)), {SIGCONT, kTimeout * 1.1}}) {
      std::this_thread::sleep_for(after);
      for (const int waiter : {0, 1}) ::kill(std::stoi(processes[waiter]), signal);
    }
    std::this_thread::sleep_for(Seconds(0.2));
  }
  EXPECT_NO_THROW(sum()->wait());
  meet();
}

TEST_P(Faults, AWaitCanBeInterrupted) {
  struct Interrupted {};
  const auto rig = connect();
  rig->communicator().set_interrupt_check([] {
    if (rank() == 1) throw Interrupted();
  });
  if (rank() == 1) {
    EXPECT_THROW(rig->communicator().barrier()->wait(), Interrupted);
  }
  meet();
}

// As a Python signal handler does.
TEST_P(Faults, AnInterruptCheckCanMakeACollective) {
  const auto rig = connect();
  Communicator& group = rig->communicator();
  std::atomic<bool> is_due = false;
  group.set_interrupt_check([&] {
    if (!is_due.exchange(false)) return;
    const WorkPtr inner = group.barrier("inner");
    meet();
    inner->wait();
  });
  group.barrier("lets NCCL connect")->wait();
  is_due = rank() == 1;
  if (rank() != 1) meet();
  group.barrier("outer")->wait();
  if (rank() != 1) group.barrier("inner")->wait();
  EXPECT_EQ(group.calls(), 3);
  meet();
}

TEST_P(Faults, AStoppedRankIsNamedAtTheTimeout) { stop_rank(2, /*inside_the_collective=*/true); }
TEST_P(Faults, AStoppedRankZeroIsNamedAtTheTimeout) { stop_rank(0, false); }

TEST_P(Faults, KillLast) { kill_rank(2, /*leaves_a_child=*/false); }
TEST_P(Faults, KillFirst) { kill_rank(0, false); }
TEST_P(Faults, KillLastAfterFork) { kill_rank(2, true); }
TEST_P(Faults, KillFirstAfterFork) { kill_rank(0, true); }

INSTANTIATE_TEST_SUITE_P(, Faults, testing::Values(variants().front()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace allstep::test
