#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "collectives/shm/communicator.h"
#include "runtime/comm/connection.h"
#include "tests/collectives/folder_store.h"
#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

namespace fs = std::filesystem;
using allstep::Checkpoints;
using allstep::Group;
using allstep::Value;

struct Net : Mlp {
  explicit Net(bool noisy) {
    add("tied", (*this)["b1"]);
    add("filters", normal({2, 3, 2, 2}, 1).contiguous(at::MemoryFormat::ChannelsLast));
    add("thawed", normal({19}, 2)).requires_grad_(false);
    if (noisy) norm = register_module("norm", torch::nn::BatchNorm1d(19));
    to(device(), at::kDouble);
  }

  torch::nn::BatchNorm1d norm = nullptr;
};

/// A job with state of every kind. A `noisy` one has dropout and BatchNorm, so it depends on the
/// split.
struct Job {
  Job(const Group& group, const fs::path& directory, bool noisy = false,
      allstep::Sharding sharding = allstep::Sharding::Auto)
      : group(group),
        model(noisy),
        replica(
            group, model,
            {.bucket_mb = 5 * kTinyBuckets, .seed = 1, .loss_scaling = {{.growth_interval = 3}}}),
        optimizer(replica, {.lr = 0.01}, sharding),
        schedule(optimizer, 4, 0.7),
        sampler(group, 60, {.batch_size = 12, .seed = 0}),
        metrics(group),
        checkpoints(group, {.directory = directory, .keep = 2}) {
    checkpoints.track("model", replica);
    checkpoints.track("optimizer", optimizer);
    checkpoints.track("schedule", schedule);
    checkpoints.track("sampler", sampler);
    checkpoints.track("metrics", metrics);
    checkpoints.track_per_sample("memory", memory, 1);
    checkpoints.track(
        "own",
        [this] { return allstep::Dict{{"text", "é\n\xff"}, {"seen", seen}, {"limit", INFINITY}}; },
        [this](const Value& saved) {
          EXPECT_EQ(saved["text"].as<std::string>(), "é\n\xff");
          EXPECT_EQ(saved["limit"].as<double>(), INFINITY);
          seen = saved["seen"].as<Tensor>().to(device());
        });
  }

  void step(const std::vector<std::int64_t>& indices) {
    model["thawed"].requires_grad_(replica.steps() >= 3);
    const Tensor rows = at::tensor(indices).to(device());
    Tensor hidden = model.hidden(normal({60, 6}, 0).index_select(0, rows)) * model["thawed"];
    if (model.norm) hidden = at::dropout(model.norm(hidden), 0.3, true);
    if (memory.defined()) hidden = hidden + memory[0] / 2;
    memory = hidden.detach().unsqueeze(0);
    const Tensor loss = hidden.matmul(model["w2"]).square().mean() + model["filters"].sin().sum();
    optimizer.zero_grad();
    replica.backward(loss, static_cast<double>(indices.size()));
    replica.clip_grad_norm(0.5);
    optimizer.step();
    schedule.step();
    metrics.add("loss", loss, static_cast<double>(indices.size()));
    const Tensor visits = at::bincount(rows, {}, 60);
    group.all_reduce(visits);
    seen += visits;
    at::rand({3}, on_device());  // Something else draws between the step and the save.
  }

  /// Resumes, runs until `steps` are done, and saves.
  Job& run(std::int64_t steps) {
    checkpoints.resume();
    for (std::int64_t epoch = sampler.first_epoch(); replica.steps() < steps; ++epoch) {
      for (const auto& indices : sampler.epoch(epoch)) {
        if (replica.steps() == steps) break;
        step(indices);
      }
    }
    checkpoints.save(steps);
    checkpoints.wait();
    return *this;
  }

  void expect_like(Job& other, double tolerance) {
    const allstep::NamedTensors theirs = allstep::state_dict(other.model);
    for (std::size_t index = 0; const auto& [name, tensor] : allstep::state_dict(model)) {
      EXPECT_TRUE(near(tensor, theirs[index++].second, tolerance)) << name;
    }
    EXPECT_TRUE(near(seen, other.seen, 0));
    EXPECT_EQ(replica.loss_scale(), other.replica.loss_scale());
    EXPECT_NEAR(metrics.compute()["loss"].value, other.metrics.compute()["loss"].value, tolerance);
  }

  Group group;
  Net model;
  allstep::Replica replica;
  allstep::AdamW optimizer;
  torch::optim::StepLR schedule;
  allstep::DistributedSampler sampler;
  allstep::Metrics metrics;
  Tensor memory;
  Tensor seen = at::zeros({60}, on_device(at::kLong));
  Checkpoints checkpoints;
};

/// Collective. Runs `action` on a group of the first `ranks` ranks.
void on_first_ranks(int ranks, const std::function<void(const Group&)>& action) {
  const SharedFolder folder;
  if (world().rank() >= ranks) return;
  allstep::test::FolderStore store(folder.path());
  allstep::detail::Connection connection;
  connection.host = connection.tensors = allstep::detail::connect_shm(store, world().rank(), ranks);
  action(Group(std::move(connection)));
}

void on_first_rank(const std::function<void()>& action) {
  world().barrier();
  if (world().rank() == 0) action();
  world().barrier();
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  names.erase(".lock");
  world().barrier();
  return names;
}

TEST(Checkpoints, ResumingAgainAndAgainIsBitIdentical) {
  for (const Path path : kPaths) {
    const Group group = connect(path);
    const SharedFolder folder;
    Job undisturbed(group, folder.path() / "a", /*noisy=*/true);
    undisturbed.run(12);
    for (const int steps : {1, 4, 6, 8}) Job(group, folder.path() / "b", true).run(steps);
    Job(group, folder.path() / "b", true).run(12).expect_like(undisturbed, 0);
  }
}

TEST(Checkpoints, AJobGoesOnWithAnyNumberOfRanksShardedOrNot) {
  const OnCpus cpus;
  const SharedFolder folder;
  Job undisturbed(world(), folder.path() / "a");
  undisturbed.run(15);
  EXPECT_TRUE(near(undisturbed.seen, at::full({60}, 3, at::kLong), 0));
  const fs::path directory = folder.path() / "b";
  on_first_ranks(std::min(world().size(), 3),
                 [&](const Group& group) { Job(group, directory).run(2); });
  on_first_ranks(std::min(world().size(), 2),
                 [&](const Group& group) { Job(group, directory).run(7); });
  on_first_ranks(
      1, [&](const Group& group) { Job(group, directory, false, allstep::Sharding::Off).run(9); });
  Job(world(), directory).run(15).expect_like(undisturbed, kExact);
}

// The fixture is this job after 7 steps on 2 ranks. It must never be written again.
TEST(Checkpoints, FormatVersion1Resumes) {
  const SharedFolder folder;
  Job undisturbed(world(), folder.path() / "a");
  undisturbed.run(12);
  on_first_rank([&] {
    fs::copy(fs::path(FIXTURES) / "checkpoint-v1", folder.path() / "b",
             fs::copy_options::recursive);
  });
  Job resumed(world(), folder.path() / "b");
  ASSERT_EQ(resumed.checkpoints.resume(), 7);
  resumed.run(12).expect_like(undisturbed, kExact);
}

TEST(Checkpoints, TrainingGoesOnWhileOneIsWrittenAndItNeedsNoWaitToAppear) {
  const SharedFolder folder;
  Job job(world(), folder.path());
  const Tensor before = job.model["b1"].detach().clone();
  job.checkpoints.save(0);
  job.step(job.sampler.epoch(0)[0]);
  const fs::path saved = folder.path() / "step-000000000";
  for (int tries = 0; tries < 6000 && !fs::exists(saved); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  const allstep::NamedTensors tensors = allstep::read_checkpoint(saved, "model");
  std::map<std::string, Tensor> by_name(tensors.begin(), tensors.end());
  EXPECT_EQ(by_name.size(), 7);
  EXPECT_TRUE(near(by_name["b1"], before, 0));
  EXPECT_TRUE(near(by_name["tied"], before, 0));
  job.checkpoints.wait();
}

TEST(Checkpoints, TheLatestAndTheBestAreKeptAndForeignFilesNeverDeleted) {
  const SharedFolder folder;
  Job job(world(), folder.path());
  on_first_rank([&] { std::ofstream(folder.path() / "notes.txt") << "mine"; });
  for (const auto& [step, score] :
       {std::pair(1, 0.9), {2, 0.3}, {2, NAN}, {3, NAN}, {4, 0.5}, {5, 0.4}, {5, 0.6}}) {
    job.checkpoints.save(step, score);
  }
  job.checkpoints.wait();
  EXPECT_EQ(names_in(folder.path()), (std::set<std::string>{"notes.txt", "step-000000002",
                                                            "step-000000004", "step-000000005"}));
  EXPECT_EQ(job.checkpoints.best(), folder.path() / "step-000000002");
  EXPECT_TRUE(throws([&] { job.checkpoints.save(3); }, {"step-000000005", "resume() or clear()"}));

  on_first_rank([&] { std::ofstream(folder.path() / "step-000000004" / "plot.png") << "mine"; });
  job.checkpoints.clear();
  EXPECT_EQ(job.checkpoints.resume(), std::nullopt);
  std::set<std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
    if (entry.is_regular_file()) files.insert(entry.path().filename());
  }
  EXPECT_EQ(files, (std::set<std::string>{".lock", "notes.txt", "plot.png"}));
}

void flip_a_bit(const fs::path& file, std::streamoff from_end) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(-from_end, std::ios::end).get();
  stream.seekp(-from_end, std::ios::end).put(static_cast<char>(byte ^ 1));
}

TEST(Checkpoints, ADamagedOneIsNamedAndTheOneBeforeIsUsed) {
  const std::string last = "rank-" + std::to_string(world().size() - 1) + ".safetensors";
  using Damage = std::function<void(const fs::path&)>;
  const std::vector<std::pair<std::string, Damage>> damages{
      {last, [](const fs::path& file) { flip_a_bit(file, 1); }},
      {last, [](const fs::path& file) { fs::resize_file(file, 100); }},
      {last, [](const fs::path& file) { fs::remove(file); }},
      {"manifest.json", [](const fs::path& file) { flip_a_bit(file, 200); }},
      {"manifest.json", [](const fs::path& file) { fs::resize_file(file, 0); }}};
  for (const auto& [name, damage] : damages) {
    const SharedFolder folder;
    for (const int steps : {1, 2}) Job(world(), folder.path()).run(steps);
    const fs::path file = folder.path() / "step-000000002" / name;
    on_first_rank([&, &damage = damage] { damage(file); });
    Job job(world(), folder.path());
    testing::internal::CaptureStderr();
    EXPECT_EQ(job.checkpoints.resume(), 1);
    EXPECT_EQ(testing::internal::GetCapturedStderr().find(file) != std::string::npos,
              world().rank() == 0);
    EXPECT_EQ(names_in(folder.path()),
              (std::set<std::string>{"step-000000001", "step-000000002.damaged"}));

    on_first_rank([&] { flip_a_bit(folder.path() / "step-000000001" / last, 1); });
    EXPECT_TRUE(throws([&] { job.checkpoints.resume(); }, {"are damaged", "step-000000001"}));
  }
}

TEST(Checkpoints, OneThatTheSystemWillNotReadIsNotTakenForDamaged) {
  const SharedFolder folder;
  for (const int steps : {1, 2}) Job(world(), folder.path()).run(steps);
  const fs::path file = folder.path() / "step-000000002" / "rank-0.safetensors";
  on_first_rank([&] {
    fs::remove(file);
    fs::create_symlink(file, file);  // Unlike permissions, a loop also stops root.
  });
  EXPECT_TRUE(
      throws([&] { Job(world(), folder.path()).run(3); }, {"cannot open " + file.string()}));
  EXPECT_EQ(names_in(folder.path()), (std::set<std::string>{"step-000000001", "step-000000002"}));
}

TEST(Checkpoints, WhatAKilledJobLeftIsTidiedUpOrPutBack) {
  const SharedFolder folder;
  Job(world(), folder.path()).run(2);
  on_first_rank([&] {
    fs::copy(folder.path() / "step-000000002", folder.path() / "step-000000003.partial-ab-1");
    fs::rename(folder.path() / "step-000000002", folder.path() / "step-000000002.old");
  });
  EXPECT_EQ(Job(world(), folder.path()).checkpoints.resume(), 2);
  EXPECT_EQ(names_in(folder.path()), std::set<std::string>{"step-000000002"});
}

TEST(Checkpoints, ADirectoryThatIsUnwritableUnsharedOrInUseIsRefused) {
  const SharedFolder folder;
  on_first_rank([&] { std::ofstream(folder.path() / "file") << "in the way"; });
  EXPECT_TRUE(throws([&] { Checkpoints(world(), {folder.path() / "file" / "below"}); },
                     {"cannot make the checkpoint directory", "Not a directory"}));
  if (world().size() != 2) return;  // The others wait for seconds, so once is enough.

  const Group impatient =
      Group::from_environment({.device = "cpu", .timeout = std::chrono::seconds(6)});
  EXPECT_TRUE(
      throws([&] { Checkpoints(impatient, {folder.path() / std::to_string(world().rank())}); },
             {"rank 1 does not see", "all ranks share"}));

  const Checkpoints held(world(), {folder.path()});
  if (is_last_rank()) {
    allstep::test::FolderStore store(folder.path());
    allstep::detail::Connection alone;
    alone.host = alone.tensors = allstep::detail::connect_shm(store, 0, 1);
    EXPECT_TRUE(throws([&] { Checkpoints(Group(alone), {folder.path()}); }, {"another job"}));
  }
  world().barrier();  // Rank 0 holds the lock until here.
}

TEST(Checkpoints, AChangedModelOrSamplerIsRefusedByName) {
  const SharedFolder folder;
  Job(world(), folder.path()).run(1);
  const auto resume = [&](const std::string& name, allstep::detail::Stateful& object) {
    Checkpoints checkpoints(world(), {folder.path()});
    checkpoints.track(name, object);
    checkpoints.resume();
  };
  Bag model{{"w1", {6, 20}}};
  allstep::Replica replica(world(), model);
  EXPECT_TRUE(throws([&] { resume("model", replica); }, {"w1 is Double[6, 19] in the checkpoint"}));
  allstep::DistributedSampler sampler(world(), 60, {.batch_size = 10});
  EXPECT_TRUE(throws([&] { resume("sampler", sampler); }, {"batch_size is 10, but was 12"}));
  EXPECT_TRUE(throws([&] { resume("other", sampler); }, {"nothing named \"other\""}));
}

TEST(Checkpoints, HoldAStockOptimizer) {
  const SharedFolder folder;
  const auto train = [&](Mlp& model, const char* name, int steps) {
    allstep::Replica replica(world(), model);
    torch::optim::Adam optimizer(model.parameters(), 0.1);
    Checkpoints checkpoints(world(), {folder.path() / name});
    checkpoints.track("model", replica);
    checkpoints.track("optimizer", optimizer);
    for (auto step = checkpoints.resume().value_or(0); step < steps; ++step) {
      optimizer.zero_grad();
      backward_on_share(replica, model, static_cast<int>(step));
      optimizer.step();
      optimizer.param_groups()[0].options().set_lr(0.1 / static_cast<double>(step + 2));
    }
    checkpoints.save(steps);
  };
  Mlp undisturbed;
  Mlp stopped;
  Mlp resumed;
  train(undisturbed, "a", 6);
  train(stopped, "b", 3);
  train(resumed, "b", 6);
  EXPECT_TRUE(same_state(resumed, undisturbed, 0));
}

TEST(StopSignal, OneRanksSignalStopsAll) {
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGUSR1}) {
    const auto inherited = std::signal(signal, SIG_DFL);
    const auto put_back = c10::make_scope_exit([&] { std::signal(signal, inherited); });
    const allstep::StopSignal stop(world());
    EXPECT_FALSE(stop.requested());
    if (is_last_rank()) std::raise(signal);
    EXPECT_TRUE(stop.requested());
  }
}

TEST(StopSignal, UnderNohupAHangUpStaysIgnored) {
  const auto inherited = std::signal(SIGHUP, SIG_IGN);
  {
    const allstep::StopSignal stop(world());
    std::raise(SIGHUP);
    EXPECT_FALSE(stop.requested());
  }
  EXPECT_EQ(std::signal(SIGHUP, inherited), SIG_IGN);
}

TEST(StopSignal, AForkedChildOutlivesAWarningButCanBeTerminated) {
  const allstep::StopSignal stop(world());
  const pid_t child = ::fork();
  if (child == 0) {
    std::raise(SIGUSR1);
    std::raise(SIGTERM);
    ::_exit(0);
  }
  int status = 0;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGTERM);
  EXPECT_FALSE(stop.requested());
}

TEST(Safetensors, KeepsTheFloatsOfEightBits) {
  const SharedFolder folder;
  const fs::path file = folder.path() / (std::to_string(world().rank()) + ".safetensors");
  const Tensor values = at::tensor({0.5, 1.0, 2.0, 64.0}).view({2, 2}).t();
  for (const at::ScalarType type : {at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz, at::kFloat8_e5m2,
                                    at::kFloat8_e5m2fnuz, at::kFloat8_e8m0fnu}) {
    allstep::save_safetensors(file, {{"w", values.to(type)}});
    const Tensor loaded = allstep::load_safetensors(file).at(0).second;
    EXPECT_EQ(loaded.scalar_type(), type);
    EXPECT_TRUE(loaded.to(values.scalar_type()).equal(values)) << type;
  }
}

TEST(Safetensors, KeepsTypesShapesAndValues) {
  const SharedFolder folder;
  const fs::path file = folder.path() / (std::to_string(world().rank()) + ".safetensors");
  const allstep::NamedTensors tensors{{"flags", at::ones({3}, at::kBool)},
                                      {"é/\"", normal({2, 3}, 1).t()},
                                      {"half", normal({5}, 2).to(at::kBFloat16)},
                                      {"empty", at::empty({0, 4})},
                                      {"scalar", at::full({}, 7, at::kLong)}};
  allstep::save_safetensors(file, tensors);
  EXPECT_TRUE(
      throws([&] { allstep::save_safetensors(file, {tensors[0], tensors[0]}); }, {"is taken"}));
  const allstep::NamedTensors loaded = allstep::load_safetensors(file);
  std::map<std::string, Tensor> by_name(loaded.begin(), loaded.end());
  EXPECT_EQ(by_name.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(near(by_name[name], tensor, 0)) << name;
}

}  // namespace
}  // namespace testing_allstep
