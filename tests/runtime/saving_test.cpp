// Checkpoints on a file system that fails, and what they cost as they grow.

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <set>
#include <sstream>

#include "common/deadline.h"
#include "runtime/checkpoint/writer.h"
#include "tests/runtime/harness.h"

namespace testing_allstep {
namespace {

namespace fs = std::filesystem;
using allstep::Checkpoints;
using allstep::Value;
using allstep::detail::Seconds;

/// Saves a few kilobytes on each rank.
struct Saver : Checkpoints {
  explicit Saver(const fs::path& directory) : Checkpoints(world(), {directory, /*keep=*/2}) {
    track_per_rank("part", [] { return at::ones({1000}); }, [](const Value& /*saved*/) {});
  }
};

/// While it lives, the last rank can write only tiny files.
class FullDisk {
 public:
  FullDisk() : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit small{1000, before_.rlim_max};
    if (is_last_rank()) ::setrlimit(RLIMIT_FSIZE, &small);
  }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit before_{};
  sighandler_t handler_;
};

/// Collective.
void change_files(const std::function<void()>& change) {
  world().barrier();
  if (world().rank() == 0) change();
  world().barrier();
}

/// Collective. The folders' names, without "step-" and the zeros.
std::set<std::string> steps_in(const fs::path& directory) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename();
    if (name != ".lock") names.insert(name.substr(name.find_first_not_of("step-0")));
  }
  world().barrier();
  return names;
}

TEST(Saving, AFailedSaveDoesNotHinderTheNext) {
  const SharedFolder folder;
  Saver saver(folder.path());
  {
    const FullDisk full;
    saver.save(1);
    saver.save(2);
  }
  saver.wait();
  EXPECT_EQ(steps_in(folder.path()), std::set<std::string>{"2"});
}

TEST(Saving, TheThirdFailureInARowThrowsOnAllRanksAndHarmsNothing) {
  if (world().size() != 2) return;  // It tries for seconds, so once is enough.
  const SharedFolder folder;
  Saver saver(folder.path());
  saver.save(1);
  saver.wait();
  {
    const FullDisk full;
    saver.save(1);
    saver.save(2);
    EXPECT_TRUE(throws([&] { saver.save(3); }, {"not saved", "000000003", "File too large"}));
  }
  EXPECT_EQ(saver.resume(), 1);
  EXPECT_EQ(steps_in(folder.path()), std::set<std::string>{"1"});
}

TEST(Saving, AWriteThatHangsDrawsAWarningAndThenFails) {
  const SharedFolder folder;
  if (world().rank() > 0) return;
  const auto directory = std::make_shared<allstep::detail::Directory>(folder.path());
  const fs::path partial = directory->partial(1, "token");
  const fs::path pipe = partial / "rank-0.safetensors";
  fs::create_directory(partial);
  ASSERT_EQ(::mkfifo(pipe.c_str(), 0600), 0);  // Opening it waits for a reader.
  testing::internal::CaptureStderr();
  {
    allstep::detail::Writer writer(
        {.directory = directory, .partial = partial, .timeout = Seconds(0.6)});
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "timeout: rank 0 has waited",
                        writer.wait_for_file(Seconds(0)));
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "for the file system to write " + partial.string(),
                      testing::internal::GetCapturedStderr());

  // The thread that was left behind can end now.
  const allstep::detail::FileDescriptor reader(::open(pipe.c_str(), O_RDONLY | O_NONBLOCK));
  for (allstep::detail::Deadline deadline(Seconds(60)); directory.use_count() > 1;) {
    ASSERT_FALSE(deadline.has_passed());
    deadline.pause(Seconds(0.01));
  }
  EXPECT_TRUE(directory->steps().empty());
}

TEST(Saving, ADirectoryThatIsDeletedOrReplacedIsLeftAlone) {
  const SharedFolder folder;
  const fs::path directory = folder.path() / "saved";
  Saver saver(directory);
  saver.save(1);
  saver.wait();
  change_files([&] { fs::remove(directory / ".lock"); });
  saver.save(2);
  saver.wait();
  EXPECT_TRUE(fs::exists(directory / ".lock"));

  change_files([&] { fs::remove_all(directory); });
  const std::vector<std::string> loss{directory.string() + " was deleted, moved or replaced"};
  EXPECT_TRUE(throws([&] { saver.save(3); }, loss));
  EXPECT_FALSE(fs::exists(directory));
  world().barrier();

  Saver other(directory);
  other.save(1);
  other.wait();
  EXPECT_TRUE(throws([&] { saver.save(4); }, loss));
  EXPECT_TRUE(throws([&] { saver.clear(); }, loss));
  EXPECT_TRUE(throws([&] { saver.resume(); }, loss));
  EXPECT_EQ(steps_in(directory), std::set<std::string>{"1"});

  change_files([&] {
    fs::remove(directory / ".lock");
    std::ofstream(directory / ".lock") << "";
  });
  EXPECT_TRUE(throws([&] { other.save(2); }, {"another job has taken"}));
}

TEST(Saving, AManifestIsNotReadAgainAtEachSave) {
  const SharedFolder folder;
  Saver saver(folder.path());
  for (const int step : {1, 2, 3}) saver.save(step, step);
  saver.wait();
  // Read again, it would have no score, and be deleted.
  change_files([&] { fs::resize_file(folder.path() / "step-000000001" / "manifest.json", 0); });
  saver.save(4, 4);
  saver.wait();
  EXPECT_EQ(steps_in(folder.path()), (std::set<std::string>{"1", "3", "4"}));
}

TEST(Saving, TheLargeTensorsOfAValueAreDealtOutIfTheRanksHaveThemInOneOrder) {
  constexpr std::int64_t kCount = 20'000;
  for (const bool same_order : {true, false}) {
    const SharedFolder folder;
    allstep::Dict state;
    for (int index = 0; index < world().size(); ++index) {
      const int key = (index + (same_order ? 0 : world().rank())) % world().size();
      state.emplace_back(std::to_string(key), at::full({kCount}, key, at::kDouble));
    }
    Value restored;
    Checkpoints checkpoints(world(), {folder.path()});
    checkpoints.track("own", [&] { return state; }, [&](const Value& saved) { restored = saved; });
    checkpoints.save(1);
    checkpoints.resume();
    for (const auto& [key, tensor] : state) {
      EXPECT_TRUE(near(restored[key].as<Tensor>(), tensor.as<Tensor>(), 0));
    }
    const fs::path own =
        folder.path() / "step-000000001" / allstep::detail::rank_file_name(world().rank());
    const int of_all = world().rank() == 0 ? world().size() : 0;
    EXPECT_EQ(fs::file_size(own) / (kCount * sizeof(double)), same_order ? 1 : of_all);
  }
}

TEST(Saving, AStockOptimizerResumesFromTheOneArchiveOfTheFirstRelease) {
  const SharedFolder folder;
  const auto step = [](Mlp& model, torch::optim::Adam& optimizer) {
    optimizer.zero_grad();
    model.loss(batch_of(0)).backward();
    optimizer.step();
  };
  const OnCpus cpus;
  std::array<Mlp, 2> models;
  torch::optim::Adam first(models[0].parameters(), 0.1);
  torch::optim::Adam second(models[1].parameters(), 0.1);
  step(models[0], first);
  step(models[1], second);
  second.state().clear();
  std::ostringstream archive;
  torch::save(first, archive);
  std::string bytes = allstep::broadcast(world(), archive.str()).as<std::string>();
  {
    Checkpoints old(world(), {folder.path()});
    old.track("optimizer",
              [&] { return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte); }, {});
    old.save(1);
    old.wait();
  }
  Checkpoints checkpoints(world(), {folder.path()});
  checkpoints.track("optimizer", second);
  checkpoints.resume();
  step(models[0], first);
  step(models[1], second);
  EXPECT_TRUE(same_state(models[1], models[0], 0));
}

}  // namespace
}  // namespace testing_allstep
