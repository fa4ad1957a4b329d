// What a rank opens, receives and allocates must not grow with the job. Ranks are threads here.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <allstep/allstep.h>
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <gtest/gtest.h>
#include <sys/inotify.h>
#include <torch/nn/module.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "collectives/reduce.h"
#include "common/file_descriptor.h"
#include "common/text.h"
#include "runtime/comm/comm.h"

namespace allstep {
namespace {

namespace fs = std::filesystem;
using detail::Collective;
using detail::Operation;

/// Where the threads meet. The last to come does the collective for all.
class Meeting {
 public:
  explicit Meeting(int ranks) : calls_(ranks), received_(ranks) {}

  void attend(int rank, const Collective& call) {
    std::unique_lock lock(mutex_);
    calls_[rank] = &call;
    if (++present_ == calls_.size()) {
      carry_out(call);
      present_ = 0;
      ++held_;
      return over_.notify_all();
    }
    if (!over_.wait_for(lock, std::chrono::seconds(60), [&] { return held_ == call.sequence; })) {
      throw Error("not all ranks came to " + call.describe());
    }
  }

  /// By all-gathers.
  std::size_t received(int rank) const { return received_[rank]; }

 private:
  std::byte* data(int rank) const { return static_cast<std::byte*>(calls_[rank]->buffer.data); }

  void carry_out(const Collective& call) {
    const int ranks = static_cast<int>(calls_.size());
    std::vector<std::byte*> all;
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_EQ(calls_[rank]->signature(), call.signature()) << call.describe();
      all.push_back(data(rank));
    }
    if (call.buffer.count == 0) return;
    if (call.operation == Operation::AllReduce || call.operation == Operation::ReduceScatter) {
      return detail::reduce(call.buffer.type, call.op, all, all, call.buffer.count);
    }
    const std::size_t part = call.buffer.bytes() / ranks;
    for (int to = 0; to < ranks; ++to) {
      if (call.operation == Operation::Broadcast) {
        std::memmove(data(to), data(call.root), call.buffer.bytes());
        continue;
      }
      for (int from = 0; from < ranks && (call.filled.empty() || to == call.root); ++from) {
        const std::size_t bytes = call.filled.empty() ? part : call.filled[from];
        std::memmove(data(to) + from * part, data(from) + from * part, bytes);
        received_[to] += bytes;
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable over_;
  std::vector<const Collective*> calls_;
  std::vector<std::size_t> received_;
  std::size_t present_ = 0;
  std::uint64_t held_ = 0;
};

class ThreadCommunicator final : public detail::Communicator {
 public:
  ThreadCommunicator(int rank, int ranks, Meeting& meeting)
      : Communicator(detail::Members(rank, ranks), detail::Seconds(60)), meeting_(meeting) {}

  std::string_view backend() const override { return "threads"; }
  void extend_timeout(detail::Seconds /*extra*/) override {}

 private:
  struct Ended final : detail::Work {
    void wait() override {}
    void hasten() override {}
  };

  detail::WorkPtr start(Collective collective) override {
    meeting_.attend(rank(), collective);
    auto work = std::make_shared<Ended>();
    completions_.end(*work, nullptr);
    return work;
  }

  Meeting& meeting_;
  detail::Completions completions_;
};

void on_threads(int ranks, Meeting& meeting, const std::function<void(const Group&)>& job) {
  at::set_num_threads(1);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const auto communicator = std::make_shared<ThreadCommunicator>(rank, ranks, meeting);
      try {
        job(Group(detail::Connection{.host = communicator, .tensors = communicator}));
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
    });
  }
}

/// The most memory that the tensors which this thread makes have at once.
struct PeakMemory final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*address*/, std::int64_t change, std::size_t /*allocated*/,
                         std::size_t /*reserved*/, c10::Device /*device*/) override {
    peak = std::max(peak, now += change);
  }
  bool memoryProfilingEnabled() const override { return true; }

  std::int64_t now = 0;
  std::int64_t peak = 0;
};

/// How often the files in a folder are opened.
class Opens {
 public:
  explicit Opens(const fs::path& folder) : events_(inotify_init1(IN_NONBLOCK)) {
    // Two equal events in a row would be merged, so the closings are wanted too.
    EXPECT_GE(inotify_add_watch(events_.get(), folder.c_str(), IN_OPEN | IN_CLOSE), 0);
  }

  int of_tensor_files() const {
    int count = 0;
    alignas(inotify_event) std::array<char, 4096> bytes{};
    for (ssize_t size = 0; (size = ::read(events_.get(), bytes.data(), bytes.size())) > 0;) {
      for (const char* at = bytes.data(); at < bytes.data() + size;) {
        const auto* event = reinterpret_cast<const inotify_event*>(at);
        if ((event->mask & IN_OPEN) != 0 && event->len > 0 && event->name[0] == 'r') ++count;
        at += sizeof(inotify_event) + event->len;
      }
    }
    return count;
  }

 private:
  detail::FileDescriptor events_;
};

class ManyRanks : public testing::TestWithParam<int> {
 protected:
  ManyRanks() {
    std::string pattern = fs::temp_directory_path() / "allstep-many-XXXXXX";
    folder = ::mkdtemp(pattern.data());
  }
  ~ManyRanks() override { fs::remove_all(folder); }

  /// Takes a step and saves, or resumes, and takes another. Returns the weights.
  at::Tensor train(int ranks, Sharding sharding, bool saves) const {
    at::Tensor result;
    Meeting meeting(ranks);
    on_threads(ranks, meeting, [&](const Group& group) {
      torch::nn::Module model;
      for (int layer = 0; layer < 64; ++layer) {
        model.register_parameter(detail::concat('w', layer),
                                 at::arange(20, at::kDouble).add(saves ? layer : -1));
      }
      Replica replica(group, model, {.reseed = false});
      AdamW optimizer(replica, {.lr = 0.5}, sharding);
      const auto step = [&] {
        optimizer.zero_grad();
        replica.backward(at::cat(model.parameters()).sin().sum(), 1);
        optimizer.step();
      };
      Checkpoints checkpoints(group, {folder});
      checkpoints.track("model", replica);
      checkpoints.track("optimizer", optimizer);
      if (saves) {
        step();
        checkpoints.save(1);
        checkpoints.wait();
      } else {
        checkpoints.resume();
      }
      step();
      if (group.rank() == ranks - 1) result = at::cat(model.parameters()).detach();
    });
    return result;
  }

  fs::path folder;
};

TEST_P(ManyRanks, AResumeOpensEachFileOnce) {
  const int ranks = GetParam();
  const at::Tensor expected = train(ranks, Sharding::On, /*saves=*/true);
  const Opens opens(folder / "step-000000001");
  for (const Sharding sharding : {Sharding::On, Sharding::Off}) {
    EXPECT_TRUE(train(ranks, sharding, /*saves=*/false).allclose(expected, 0, 1e-9));
    EXPECT_EQ(opens.of_tensor_files(), ranks);
  }
  // Each slice of the state now lies in two or three files.
  EXPECT_TRUE(train(ranks * 5 / 8, Sharding::On, /*saves=*/false).allclose(expected, 0, 1e-9));
  EXPECT_LE(opens.of_tensor_files(), 4 * ranks);
}

TEST_P(ManyRanks, AGatherToOneRankBurdensNoOther) {
  const int ranks = GetParam();
  constexpr std::int64_t kBytes = 48 << 20;
  constexpr std::int64_t kRound = 4 << 20;
  constexpr std::int64_t kRows = 192;
  const at::Tensor whole = at::arange(kBytes / 4, at::kInt).view({kRows, -1});
  Meeting meeting(ranks);
  on_threads(ranks, meeting, [&](const Group& group) {
    std::vector<std::int64_t> indices;
    for (int row = group.rank(); row < kRows; row += ranks) indices.push_back(row);
    const at::Tensor mine = whole.index_select(0, at::tensor(indices));
    const auto memory = std::make_shared<PeakMemory>();
    const c10::DebugInfoGuard watching(c10::DebugInfoKind::PROFILER_STATE, memory);
    const Value joined = gather(group, mine, {.to = 1, .indices = indices});
    const bool gets = group.rank() == 1;
    EXPECT_GT(memory->peak, gets ? kBytes : 0);
    EXPECT_LT(memory->peak, (gets ? 2 * kBytes : kRound) + (1 << 16));
    EXPECT_TRUE(gets ? joined.as<at::Tensor>().equal(whole) : joined.is_none());
  });
  EXPECT_GE(meeting.received(1), kBytes);
  EXPECT_EQ(meeting.received(0), 32 * ranks);
}

TEST_P(ManyRanks, OneLargeValueIsNotPaddedForAll) {
  const int ranks = GetParam();
  const at::Tensor large = at::arange(1 << 18, at::kLong).view({512, -1}).t();
  Meeting meeting(ranks);
  on_threads(ranks, meeting, [&](const Group& group) {
    const auto all = gather_each(group, group.rank() == 2 ? Value(large) : Value(group.rank()));
    EXPECT_TRUE(all[2].as<at::Tensor>().equal(large));
    EXPECT_EQ(all.back().as<std::int64_t>(), ranks - 1);
  });
  EXPECT_LT(meeting.received(0), large.nbytes());
}

INSTANTIATE_TEST_SUITE_P(, ManyRanks, testing::Values(8, 64));

}  // namespace
}  // namespace allstep
