// Where a job is in its data, and what ranks must agree on.

#include "runtime/comm/comm.h"
#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

using Batch = allstep::DistributedSampler::Indices;

struct IndexSet : torch::data::datasets::BatchDataset<IndexSet, Batch> {
  Batch get_batch(c10::ArrayRef<std::size_t> indices) override {
    return {indices.begin(), indices.end()};
  }
  std::optional<std::size_t> size() const override { return 60; }
};

/// Three epochs of 12 batches, read through epoch() if `workers` is negative.
struct ReadingJob {
  ReadingJob(const std::filesystem::path& folder, int workers, std::size_t batches_per_step)
      : checkpoints(world(), {folder}), workers(workers), batches_per_step(batches_per_step) {
    checkpoints.track("model", replica);
    checkpoints.track("sampler", sampler);
    checkpoints.resume();
  }

  void train_on(const Batch& batch) {
    held.push_back(batch);
    if (held.size() < batches_per_step) return;
    double weight = 0;
    for (const Batch& one : held) weight += static_cast<double>(one.size());
    replica.begin_step({weight}, static_cast<int>(held.size()));
    for (const Batch& one : held) {
      replica.backward(model["w"].sum(), static_cast<double>(one.size()));
      seen.push_back(one);
    }
    held.clear();
  }

  std::vector<Batch> run_until(std::int64_t steps) {
    const auto loader = torch::data::make_data_loader(
        IndexSet(), sampler, torch::data::DataLoaderOptions().workers(std::max(workers, 0)));
    const auto read = [&](auto&& batches) {
      for (const Batch& batch : batches) {
        train_on(batch);
        if (replica.steps() == steps) break;
      }
    };
    for (auto epoch = sampler.first_epoch(); epoch < 3 && replica.steps() < steps; ++epoch) {
      workers < 0 ? read(sampler.epoch(epoch)) : read(*loader);
    }
    checkpoints.save(replica.steps());
    checkpoints.wait();
    return seen;
  }

  Bag model{{"w", {2}}};
  allstep::Replica replica{world(), model};
  allstep::DistributedSampler sampler{world(), 60, {.batch_size = 5, .seed = 0}};
  allstep::Checkpoints checkpoints;
  int workers;
  std::size_t batches_per_step;
  std::vector<Batch> held;
  std::vector<Batch> seen;
};

TEST(Position, IsRightWithSeveralBatchesToAStepAndWorkersThatReadAhead) {
  const allstep::DistributedSampler reference(world(), 60, {.batch_size = 5, .seed = 0});
  std::vector<Batch> expected;
  for (const int epoch : {0, 1, 2})
    std::ranges::copy(reference.epoch(epoch), std::back_inserter(expected));
  for (const int workers : {-1, 0, 2}) {
    for (const std::size_t batches : {1, 3}) {
      const SharedFolder folder;
      std::vector<Batch> seen;
      for (const int steps : {1, 4, 7, 11, 99}) {
        std::ranges::copy(ReadingJob(folder.path(), workers, batches).run_until(steps),
                          std::back_inserter(seen));
      }
      EXPECT_EQ(seen, expected) << workers << " workers, " << batches << " batches to a step";
    }
  }
}

TEST(Position, ASaveOnTheLastBatchStaysInItsEpochAndOneAfterTheLoopDoesNot) {
  for (const int workers : {-2, -1, 0, 2}) {
    const SharedFolder folder;
    ReadingJob job(folder.path(), workers, 1);
    allstep::Value within;
    const auto train = [&](const Batch& batch) {
      job.train_on(batch);
      within = job.sampler.state();
    };
    if (workers == -2) {
      const auto shares = job.sampler.epoch(0);
      for (std::size_t index = 0; index != 12; ++index) train(shares[index]);
    } else if (workers == -1) {
      for (const Batch& batch : job.sampler.epoch(0)) train(batch);
    } else {
      const auto loader = torch::data::make_data_loader(
          IndexSet(), job.sampler, torch::data::DataLoaderOptions().workers(workers));
      for (const Batch& batch : *loader) train(batch);
    }
    const allstep::Value after = job.sampler.state();
    job.sampler.restore(within);
    EXPECT_EQ(job.sampler.first_epoch(), 0) << workers;
    EXPECT_TRUE(job.sampler.begin() == allstep::DistributedSampler::end()) << workers;
    job.sampler.restore(after);
    EXPECT_EQ(job.sampler.first_epoch(), 1) << workers;
    EXPECT_EQ(*job.sampler.begin(), job.sampler.epoch(1).front()) << workers;
  }
}

TEST(Position, ATrackedSamplerRefusesALoopThatItCannotFollow) {
  const SharedFolder folder;
  ReadingJob job(folder.path(), -1, 1);
  const std::vector<Batch> copy = job.sampler.epoch(0);
  EXPECT_TRUE(throws([&] { job.train_on(copy[0]); }, {"ahead of its steps", "epoch()"}));
}

TEST(SharedSettings, NameWhatDiffersAndLeaveOutWhatOnlySomeRanksHave) {
  allstep::detail::SharedSettings settings;
  const auto agreed = [&] {
    return identical_on_all_ranks(at::full({}, static_cast<std::int64_t>(settings.digest())));
  };
  settings.declare("the optimizer", {{"lr", 0.1}});
  if (is_last_rank()) settings.declare("a private one", {{"count", 1}});
  settings.check(world(), {});
  if (is_last_rank()) settings.declare("a private one", {{"count", 2}});
  EXPECT_TRUE(agreed());
  if (world().size() == 1) return;
  if (!is_last_rank()) settings.declare("a private one", {{"count", 0.25}}, "Count alike.");
  EXPECT_TRUE(throws([&] { settings.check(world(), {}); },
                     {"count of a private one", ": 0.25\n", ": 2\n", "Count alike."}));
}

TEST(SharedSettings, SamplersThatDifferStopAStep) {
  if (world().size() == 1) return;
  Bag model{{"w", {2}}};
  allstep::Replica replica(world(), model);
  const allstep::DistributedSampler sampler(world(), is_last_rank() ? 9 : 8, {});
  sampler.epoch(0);
  EXPECT_TRUE(throws([&] { replica.backward(model["w"].sum(), 1); }, {"disagree on size"}));
}

TEST(TrackedState, EachRankGetsItsOwnBack) {
  const SharedFolder folder;
  allstep::Checkpoints checkpoints(world(), {folder.path()});
  std::int64_t declared = world().rank();
  Tensor found = at::full({world().rank()}, 2);
  checkpoints.track_per_rank(
      "declared", [&] { return declared; },
      [&](const allstep::Value& saved) { declared = saved.as<std::int64_t>(); });
  checkpoints.track(
      "found", [&] { return found; },
      [&](const allstep::Value& saved) { found = saved.as<Tensor>(); });
  checkpoints.save(1);
  declared = -1;
  found.reset();
  checkpoints.resume();
  EXPECT_EQ(declared, world().rank());
  EXPECT_TRUE(found.equal(at::full({world().rank()}, 2)));
}

TEST(TrackedState, AFailureOnOneRankCommitsNothingAndAnOptimizerThatDiffersIsSavedAndRefused) {
  const SharedFolder folder;
  Bag model{{"w", {2}}};
  torch::optim::Adam optimizer(model.parameters());
  allstep::Checkpoints checkpoints(world(), {folder.path()});
  bool fails = is_last_rank();
  checkpoints.track(
      "own", [&] { return fails ? throw std::runtime_error("out of ink") : 1; },
      [](const allstep::Value& /*saved*/) {});
  checkpoints.track("optimizer", optimizer);
  EXPECT_TRUE(throws([&] { checkpoints.save(1); }, {"out of ink"}));
  EXPECT_EQ(checkpoints.resume(), std::nullopt);
  fails = false;
  model["w"].mutable_grad() = at::full({2}, world().rank(), on_device());
  optimizer.step();
  if (world().size() > 1) {
    EXPECT_TRUE(throws([&] { checkpoints.save(1); }, {"parameter 0 of group 0/exp_avg differs"}));
    EXPECT_EQ(checkpoints.resume(), 1);
  }
}

}  // namespace
}  // namespace testing_allstep
