#include <future>
#include <map>

#include "collectives/messages/tcp.h"
#include "collectives/store_gather.h"
#include "common/socket.h"
#include "common/store_server.h"
#include "common/text.h"
#include "common/worker_variables.h"
#include "runtime/bootstrap/cores.h"
#include "runtime/bootstrap/device_choice.h"
#include "runtime/bootstrap/request.h"
#include "runtime/bootstrap/tcp_store.h"
#include "tests/collectives/expect_error.h"

namespace allstep::detail {
namespace {

using test::expect_error;

/// From "A=1 B=2". A later value replaces an earlier one, and an empty one removes it.
VariableLookup variables_in(const std::string& text) {
  std::map<std::string, std::string> values;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return [values](const std::string& name) {
    const auto found = values.find(name);
    return found == values.end() || found->second.empty() ? std::nullopt
                                                          : std::optional(found->second);
  };
}

Environment read(const std::string& text) { return read_environment(variables_in(text)); }

const std::string kTorchrun =
    " RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node0 MASTER_PORT=29500 ";
const std::string kMpirun =
    " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"
    " OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=77 ";
const std::string kSrun =
    " SLURM_PROCID=6 SLURM_NTASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_JOB_ID=12 SLURM_STEP_ID=0"
    " SLURM_STEP_NODELIST=gpu[07-09],login SLURM_STEP_TASKS_PER_NODE=2(x3),1 ";

TEST(Environment, AloneOrInABatchScriptIsAGroupOfOne) {
  for (const char* text :
       {"", "MASTER_ADDR=node0", "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1"}) {
    EXPECT_EQ(read(text).launcher, Launcher::None);
    EXPECT_EQ(read(text).size, 1);
  }
}

TEST(Environment, ReadsTorchrun) {
  const Environment found = read(kTorchrun);
  EXPECT_EQ(concat(found.rank, found.size, *found.local_rank, *found.local_size), "3412");
  EXPECT_EQ(concat(found.master_address, ':', found.master_port), "node0:29500");
  EXPECT_FALSE(found.launcher_serves_store || found.mpi_can_start);
  EXPECT_TRUE(read(kTorchrun + "TORCHELASTIC_USE_AGENT_STORE=True").launcher_serves_store);
  EXPECT_EQ(read(kTorchrun + "MASTER_ADDR=[fd00::1]").master_address, "fd00::1");
}

TEST(Environment, ReadsSrun) {
  const Environment found = read(kSrun);
  EXPECT_EQ(concat(found.rank, found.size, *found.local_rank, *found.local_size), "6701");
  EXPECT_EQ(found.master_address, "gpu07");
  EXPECT_NE(found.master_port, read(kSrun + "SLURM_STEP_ID=1").master_port);
  EXPECT_EQ(read(kSrun + "SLURM_STEP_NODELIST=r[1,3]n[02-04]").master_address, "r1n02");
  EXPECT_EQ(read(kSrun + "MASTER_ADDR=head MASTER_PORT=5").master_port, 5);
  EXPECT_EQ(read(kSrun + "SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=7").size, 7);
  EXPECT_FALSE(found.mpi_can_start);
  EXPECT_TRUE(read(kSrun + "PMIX_RANK=6").mpi_can_start);
}

TEST(Environment, ReadsTheMpirunsOfMpichIntelAndMvapich) {
  const std::string hydra = " PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 ";
  const std::string master = " MASTER_ADDR=node0 MASTER_PORT=29500 ";
  const std::string mvapich =
      "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 "
      "MV2_COMM_WORLD_LOCAL_SIZE=2";
  for (const std::string& text : {hydra, kSrun + hydra, mvapich}) {
    const Environment found = read(text + master);
    EXPECT_EQ(concat(found.rank, found.size, *found.local_rank, *found.local_size), "3412");
    EXPECT_FALSE(found.mpi_can_start);
    expect_error<Error>([&] { read(text); }, {"several hosts", "MASTER_ADDR"});
  }
  EXPECT_TRUE(read(hydra + "MPI_LOCALNRANKS=4").master_address.starts_with('@'));
  EXPECT_EQ(read(hydra + master).master_address, "node0");
  EXPECT_EQ(read(hydra + master + "MPI_LOCALNRANKS=4").master_address, "127.0.0.1");
  EXPECT_EQ(read(hydra + "RANK=0 WORLD_SIZE=1").size, 1);
  EXPECT_EQ(read(kSrun + "PMI_RANK=6 PMI_SIZE=7").launcher, Launcher::Srun);
  EXPECT_EQ(read("PMIX_RANK=0").size, 1);  // MPI_Init sets it in a lone process.
  expect_error<Error>([] { read("PMIX_RANK=2"); }, {"PMIX_RANK=2", "one of several ranks"});
}

TEST(Environment, TheLaunchersStoreComesBeforeRankZerosButAfterAnAgents) {
  const auto store = [](const std::string& text) {
    const Environment found = read(text);
    return concat(found.master_address, ' ', found.master_port, ' ', found.launcher_serves_store);
  };
  EXPECT_EQ(store(kTorchrun + "ALLSTEP_STORE=[fd00::1]:7"), "fd00::1 7 1");
  EXPECT_EQ(store(kMpirun + kTorchrun + "ALLSTEP_STORE=@name"), "@name 0 1");
  EXPECT_EQ(store(kTorchrun + "ALLSTEP_STORE=@name TORCHELASTIC_USE_AGENT_STORE=True"),
            "node0 29500 1");
  expect_error<Error>([&] { store(kTorchrun + "ALLSTEP_STORE=node0"); }, {"has no port"});
}

TEST(DeviceChoice, IsNeverTheCpuByAccident) {
  using Outcome = GpuProbe::Outcome;
  const auto choice = [](const DeviceEvidence& evidence) {
    testing::internal::CaptureStderr();
    const std::string device = choose_device(evidence);
    return device + (testing::internal::GetCapturedStderr().empty() ? "" : " with a warning");
  };
  EXPECT_EQ(choice({{Outcome::Found}, true, true}), "cuda");
  EXPECT_EQ(choice({{Outcome::NoDriver}, false, true}), "cpu");
  EXPECT_EQ(choice({{Outcome::NoGpu}, false, true}), "cpu");
  EXPECT_EQ(choice({{Outcome::NoGpu}, true, true, "9"}), "cpu with a warning");
  EXPECT_EQ(choice({{Outcome::Found}, true, false}), "cpu with a warning");
  expect_error<Error>([] { choose_device({{Outcome::DriverFails, {}, "error 803"}, false, true}); },
                      {"error 803", "ALLSTEP_DEVICE=cpu"});
  expect_error<Error>([] { choose_device({{Outcome::NoDriver}, true, true}); },
                      {"no libcuda.so.1"});
}

TEST(Environment, OneHostMeetsWhereNoOtherCanReach) {
  EXPECT_EQ(read(kTorchrun + "LOCAL_WORLD_SIZE=4").master_address, "127.0.0.1");
  const std::string mpirun = kMpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=4 ";
  EXPECT_TRUE(read(mpirun).master_address.starts_with('@'));
  EXPECT_NE(read(mpirun).master_address, read(mpirun + "PMIX_NAMESPACE=78").master_address);
  EXPECT_TRUE(
      read(kSrun + "SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=7").master_address.starts_with('@'));
}

TEST(Environment, TheInnermostLauncherCounts) {
  EXPECT_EQ(read(kSrun + kMpirun).launcher, Launcher::Mpirun);
  EXPECT_EQ(read(kSrun + kTorchrun + "TORCHELASTIC_RUN_ID=a").launcher, Launcher::Torchrun);
  EXPECT_EQ(read(kMpirun + kTorchrun + "TORCHELASTIC_RUN_ID=a WORLD_SIZE=8").size, 8);
  // allstep run --hosts, and a script that copies the ranks for PyTorch.
  EXPECT_TRUE(read(kMpirun + kTorchrun + "TORCHELASTIC_RUN_ID=a").mpi_can_start);
  EXPECT_EQ(read(kSrun + "RANK=6 WORLD_SIZE=7").launcher, Launcher::Srun);
}

TEST(Environment, HalfSetOrContradictoryVariablesAreNamed) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"RANK=0", "RANK=0 is set but WORLD_SIZE is not"},
      {"WORLD_SIZE=2", "but RANK is not"},
      {"LOCAL_RANK=0", "LOCAL_RANK=0 is set but RANK is not"},
      {kTorchrun + "MASTER_ADDR=", "but MASTER_ADDR is not"},
      {kTorchrun + "MASTER_PORT=", "but MASTER_PORT is not"},
      {kTorchrun + "MASTER_PORT=70000", "MASTER_PORT=70000 is not a whole number"},
      {kTorchrun + "RANK=1x", "RANK=1x is not a whole number"},
      {kTorchrun + "RANK=4", "RANK=4 contradicts WORLD_SIZE=4"},
      {kTorchrun + "LOCAL_RANK=2", "LOCAL_RANK=2 contradicts LOCAL_WORLD_SIZE=2"},
      {kMpirun + "OMPI_COMM_WORLD_SIZE=", "but OMPI_COMM_WORLD_SIZE is not"},
      {kMpirun + "RANK=0 WORLD_SIZE=4", "RANK=0 contradicts OMPI_COMM_WORLD_RANK=3"},
      {kSrun + "WORLD_SIZE=2", "WORLD_SIZE=2 contradicts SLURM_NTASKS=7"},
      {kSrun + "SLURM_PROCID=7", "SLURM_PROCID=7 contradicts SLURM_NTASKS=7"},
      {kSrun + "SLURM_PROCID=", "but SLURM_PROCID is not"},
      {kSrun + "SLURM_STEP_NODELIST=", "but SLURM_STEP_NODELIST is not"},
      {kSrun + "SLURM_STEP_TASKS_PER_NODE=2(x4)", "2(x4) contradicts SLURM_NTASKS=7"},
      {kSrun + "SLURM_STEP_TASKS_PER_NODE=2(x", "is not a list such as"},
      {kSrun + "SLURM_NODEID=4", "SLURM_NODEID=4 contradicts"},
      {kSrun + "SLURM_LOCALID=1", "SLURM_LOCALID=1 contradicts"}};
  for (const auto& each : cases) expect_error<Error>([&] { read(each.first); }, {each.second});
}

TEST(Request, OptionsComeBeforeVariablesAndABackendBringsItsDevice) {
  const VariableLookup variables = variables_in("ALLSTEP_BACKEND=nccl ALLSTEP_TIMEOUT=2.5");
  EXPECT_EQ(read_request({}, variables).device, "cuda");
  EXPECT_EQ(read_request({}, variables).timeout, Seconds(2.5));
  EXPECT_EQ(read_request({.backend = "mpi"}, variables).device, "cpu");
  EXPECT_EQ(read_request({.timeout = Seconds(7)}, variables).timeout, Seconds(7));
  expect_error<Error>([&] { read_request({.device = "cpu"}, variables); }, {"nccl", "not cpu"});
  for (const std::string bad :
       {"ALLSTEP_TIMEOUT=0", "ALLSTEP_TIMEOUT=10s", "ALLSTEP_TIMEOUT=nan"}) {
    expect_error<Error>([&] { read_request({}, variables_in(bad)); }, {bad});
  }
  expect_error<Error>([] { read_request({}, variables_in("ALLSTEP_COMPRESSION=1")); },
                      {"\"1\" in ALLSTEP_COMPRESSION", "auto, on, off"});
  expect_error<Error>([] { read_request({}, variables_in("ALLSTEP_BACKEND=gloo")); },
                      {"\"gloo\" in ALLSTEP_BACKEND", "shm, nccl, mpi"});
}

TEST(Cores, AreDividedAmongTheRanksThatMayUseThem) {
  const Cpus all = parse_cpu_list("0-3,8");
  EXPECT_EQ(all, (Cpus{0, 1, 2, 3, 8}));
  EXPECT_EQ(share_cores({all, all}, 0).own, (Cpus{0, 1}));
  EXPECT_EQ(share_cores({all, all}, 1).own, (Cpus{2, 3, 8}));
  EXPECT_EQ(share_cores({{0, 1}, {2, 3}}, 1).own, (Cpus{2, 3}));
  EXPECT_EQ(share_cores({{0, 1}, {0, 1}, {0, 1}}, 2).count, 0);
  EXPECT_EQ(share_cores({all, {0, 1}}, 0).own, Cpus());
}

Environment rank_at(const std::string& address, int rank, int size, int port = 0) {
  return {.rank = rank, .size = size, .master_address = address, .master_port = port};
}

TEST(Store, NamesTheMissingRankToAllWhoCame) {
  const std::string address = '@' + random_token();
  const auto come = [&](int rank, double timeout) {
    expect_error<PeerError>([&] { meet_at_master(rank_at(address, rank, 3), Seconds(timeout)); },
                            {"timeout", "for rank 1 in the rendezvous", "(caused by rank 1)"});
  };
  auto last = std::async(std::launch::async, come, 2, 30);
  come(0, 1);
  last.get();
}

TEST(Store, NamesABusyPortAtOnce) {
  // An abstract socket, since a port that this process holds would pass for torch.distributed's.
  const std::string address = '@' + random_token();
  const net::Listener other(address, 0);
  expect_error<Error>([&] { meet_at_master(rank_at(address, 0, 2), Seconds(60)); },
                      {"cannot listen on " + address, "in use"});
}

TEST(Store, RankZeroServesTheOthersAfterItHasDroppedItsOwnEnd) {
  const std::string address = '@' + random_token();
  const auto meet = [&](int rank) {
    std::shared_ptr<RemoteStore> store = meet_at_master(rank_at(address, rank, 2), Seconds(60));
    store->finish_start_up();
    return store;
  };
  auto coming = std::async(std::launch::async, meet, 1);
  meet(0);
  const std::shared_ptr<Store> whole = coming.get();
  PrefixStore one(whole, "one/", {1});
  PrefixStore other(whole, "other/", {1});
  one.set("key", "1");
  other.set("key", "2");
  EXPECT_EQ(one.get("key", 0) + other.get("key", 0), "12");
}

TEST(Environment, TheLaunchersSecretHoldsForItsOwnRanksAndTheUsersForAllOthers) {
  for (const std::string& launcher : {kTorchrun, kMpirun, kSrun})
    EXPECT_EQ(read(launcher + " ALLSTEP_SECRET=users").secret, "users");
  const std::string worker = kTorchrun + "ALLSTEP_JOB_SECRET=launchers ALLSTEP_STAMP=" +
                             worker_stamp(variables_in(kTorchrun));
  EXPECT_EQ(read(worker).secret, "launchers");
  EXPECT_EQ(read(worker + " ALLSTEP_STORE=@name RANK=2").secret, "launchers");
  EXPECT_EQ(read(worker + " ALLSTEP_STORE=@name TORCHELASTIC_USE_AGENT_STORE=True").secret, "");
}

TEST(Store, RankZeroTurnsAwayAnotherSecretAndGoesOnWaiting) {
  const std::string address = '@' + random_token();
  const auto meet = [&](int rank, const std::string& secret) {
    Environment environment = rank_at(address, rank, 2);
    environment.secret = secret;
    return exchange_values(*meet_at_master(environment, Seconds(60)), rank, 2, "key", secret);
  };
  auto first = std::async(std::launch::async, meet, 0, "right");
  expect_error<Error>([&] { meet(1, "wrong"); }, {"rank 1 was turned away", "ALLSTEP_SECRET"});
  meet(1, "right");
  EXPECT_EQ(first.get().at(1), "right");
}

/// As torchrun's, which anybody can read.
class OpenStore final : public Store {
 public:
  OpenStore(const Environment& environment, std::string secret)
      : store_(meet_at_master(environment, Seconds(60))), secret_(std::move(secret)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  std::string get(const std::string& key, int writer) override { return store_->get(key, writer); }
  std::string secret() const override { return secret_; }

 private:
  std::unique_ptr<Store> store_;
  std::string secret_;
};

TEST(Store, ReadingItOpensNoRanksPortWithoutTheSecret) {
  const std::string address = '@' + random_token();
  const auto refused = [&](int rank, const std::string& secret) {
    const auto store = std::make_shared<OpenStore>(rank_at(address, rank, 2), secret);
    PrefixStore part(store, "part/", {0, 1});
    expect_error<Error>([&] { messages::connect_tcp(part, rank, 2, {.timeout = Seconds(60)}); },
                        {"cannot reach rank 0", "ALLSTEP_SECRET"});
  };
  auto stranger = std::async(std::launch::async, refused, 1, "");
  refused(0, "right");
  stranger.get();
}

TEST(Store, AnAgentsOldKeysAndStrayVisitorsDoNoHarm) {
  const std::string address = '@' + random_token();
  StoreServer agent("", 2);
  agent.listen(address);
  std::vector<net::Socket> strays;
  for (const std::string& bytes : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(),
                                   std::string(3, '\0'), std::string(100'000, '\1')}) {
    strays.emplace_back(net::Socket::connect(address, 0, Seconds(5))).send(bytes);
  }
  for (const std::string attempt : {"first", "second", "third"}) {
    const auto meet = [&](int rank) {
      Environment environment = rank_at(address, rank, 2);
      environment.launcher_serves_store = true;
      return exchange_values(*meet_at_master(environment, Seconds(60)), rank, 2, "key",
                             concat(attempt, rank));
    };
    auto other = std::async(std::launch::async, meet, 1);
    const std::vector expected{attempt + '0', attempt + '1'};
    EXPECT_EQ(meet(0), expected);
    EXPECT_EQ(other.get(), expected);
  }
}

}  // namespace
}  // namespace allstep::detail
