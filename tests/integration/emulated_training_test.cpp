// The reducer's and the optimizer's traffic, through the NCCL backend and the emulator.

#include "collectives/messages/tcp.h"
#include "collectives/shm/communicator.h"
#include "runtime/comm/connection.h"
#include "tests/collectives/emulator/emulated_rank.h"
#include "tests/integration/regression.h"

namespace allstep::test {
namespace {

using detail::nccl::OwnedStream;
using namespace std::chrono_literals;

/// Tensor operations on the CPU cannot be queued. So the host stands for the compute stream, and
/// catches up with it whenever that stream is made to wait.
class EmulatedStreamSync final : public detail::StreamSync {
 public:
  explicit EmulatedStreamSync(OwnedStream compute) : compute_(std::move(compute)) {}

  bool asynchronous() const override { return true; }
  detail::Stream current_stream() const override { return compute_.get(); }
  void join(detail::Work& work) const override {
    work.order_before(compute_.get());
    compute_->mark().wait();
  }

 private:
  OwnedStream compute_;
};

struct Setting {
  int ranks;
  Sharding sharding;
  bool one_host;
};

class EmulatedTraining : public testing::TestWithParam<Setting> {};

TEST_P(EmulatedTraining, ReachesTheWeightsOfOneProcess) {
  const Setting setting = GetParam();
  const at::Tensor reference = Regression::reference();
  std::vector<at::Tensor> results(setting.ranks);
  // Slow kernels expose whatever reads a bucket without joining it.
  const auto slow = [](int) { return EmulatorOptions{.kernel_delay = 2ms, .any_memory = true}; };
  run_emulated_ranks(setting.ranks, slow, [&](EmulatedRank& rank) {
    const OwnedStream compute = rank.gpu.make_stream();
    const auto device = rank.connect();
    const Group group(detail::Connection{
        .host = fail_together(
            setting.one_host
                ? connect_shm(rank.store, rank.rank, rank.size)
                : detail::messages::connect_tcp(rank.store, rank.rank, rank.size, {.timeout = 60s}),
            device),
        .tensors = device,
        .stream_sync = std::make_shared<EmulatedStreamSync>(compute)});
    const Regression job(at::kCPU, rank.rank);
    ReplicaOptions options = Regression::kReplica;
    options.seed = 0;
    Replica replica(group, job.model(), options, {});
    SGD optimizer(replica, Regression::kSgd, setting.sharding);

    const auto launched = [&] { return rank.emulator->record().launches.size(); };
    std::size_t step_began_at = 0;
    job.first_weight().register_hook([&](const at::Tensor& /*gradient*/) {
      EXPECT_GE(launched(), step_began_at + 2) << "no overlap";
    });
    for (std::size_t step = 0; step < Regression::kBatchSizes.size(); ++step) {
      optimizer.zero_grad();
      step_began_at = launched();
      job.backward(replica, step);
      optimizer.step();
    }
    results[rank.rank] = job.flat_weights();

    const Emulator::Record record = rank.emulator->record();
    EXPECT_EQ(record.synchronizations, 0);
    for (const auto& launch : record.launches) EXPECT_TRUE(launch.after.contains(compute.get()));
  });
  for (const at::Tensor& weights : results) {
    ASSERT_TRUE(weights.defined());
    EXPECT_TRUE(weights.equal(results[0]));
    EXPECT_LT((weights - reference).abs().max().item<double>(), 1e-9);
  }
}

INSTANTIATE_TEST_SUITE_P(, EmulatedTraining,
                         testing::Values(Setting{2, Sharding::Off, true},
                                         Setting{3, Sharding::On, true},
                                         Setting{5, Sharding::Off, false},
                                         Setting{2, Sharding::On, false}),
                         [](const auto& each) { return std::to_string(each.index); });

}  // namespace
}  // namespace allstep::test
