#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "common/cpus.h"
#include "common/deadline.h"
#include "common/file.h"
#include "common/meeting_socket.h"
#include "common/socket.h"
#include "common/status_channel.h"
#include "common/text.h"
#include "common/worker_variables.h"

namespace allstep::detail {
namespace {

using VariableMap = std::map<std::string, std::string>;

VariableLookup lookup_in(const VariableMap& variables) {
  return [variables](const std::string& name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  };
}

/// Returns the child's wait status.
int in_child(const std::function<int()>& action) {
  const pid_t child = fork();
  if (child == 0) _exit(action());
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

class Folder : public testing::Test {
 protected:
  Folder() { std::filesystem::create_directories(root); }
  ~Folder() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  Path root = Path(testing::TempDir()) / ("allstep-" + random_token());
};

TEST_F(Folder, TheTightestQuotaAboveAProcessHolds) {
  EXPECT_EQ(cpu_quota(root), CPU_SETSIZE);
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(cpu_quota(root), 3);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root), 2);
}

TEST_F(Folder, AnAtomicFileAppearsWholeOrNotAtAll) {
  write("file", "old");
  write("file.part", "left by a crash");
  AtomicFile(root / "file", ".part").write("given up");
  EXPECT_EQ(try_read_file(root / "file"), "old");
  EXPECT_FALSE(try_read_file(root / "file.part"));
  AtomicFile file(root / "file", ".part");
  file.write("new");
  file.commit();
  EXPECT_EQ(MappedFile(root / "file").bytes(), "new");
}

TEST_F(Folder, TwoAtomicFilesOfOneNameDoNotMix) {
  AtomicFile first(root / "file", ".part");
  first.write("the first");
  AtomicFile second(root / "file", ".part");
  second.write("second");
  AtomicFile(root / "file", ".part").write("given up");
  first.commit();
  EXPECT_EQ(try_read_file(root / "file"), "the first");
  second.commit();
  EXPECT_EQ(try_read_file(root / "file"), "second");
}

TEST(StatusReports, ComeFromAForkedChildWithTheirFields) {
  StatusListener listener;
  const StatusChannel channel(lookup_in({{kStatusVariable, listener.variable_for(5)}}));
  ASSERT_EQ(in_child([&] { return channel.blame(2, BlameReason::Left), 0; }), 0);
  channel.send({"step", {{"number", "7"}, {"note", "a b\n=c"}}});
  const auto reports = listener.receive();
  ASSERT_EQ(reports.size(), 2);
  EXPECT_EQ(reports[0].first, 5);
  EXPECT_EQ(reports[0].second.blame()->rank, 2);
  EXPECT_EQ(reports[0].second.blame()->reason, BlameReason::Left);
  EXPECT_FALSE(reports[1].second.blame());
  EXPECT_EQ(reports[1].second.fields.at("note"), "a b\n=c");
}

TEST(AwakeClock, LeavesOutStopsButNotASlowReader) {
  AwakeClock clock;
  const auto read = [&](double elapsed) { return clock.read(Seconds(elapsed)).count(); };
  EXPECT_EQ(read(0.125), 0.125);
  EXPECT_EQ(read(60.125), 0.375);
  EXPECT_EQ(read(62.125), 2.375);
  clock.set_paused(true);
  EXPECT_EQ(read(62.25), 2.375);
  EXPECT_EQ(clock.stopped().count(), 59.875);
}

TEST(LocalSockets, ServeOnlyTheirOwnUser) {
  constexpr uid_t kNobody = 65534;
  if (in_child([] { return setuid(kNobody); }) != 0 || getuid() == kNobody) {
    ASSERT_EQ(std::getenv("CI"), nullptr) << "CI must be able to become another user";
    GTEST_SKIP() << "needs the right to become another user";
  }
  StatusListener listener;
  const std::string name = "@allstep-" + random_token();
  net::Server server(1);
  server.listen({name, 0});
  const int status = in_child([&] {
    if (setuid(kNobody) != 0) return 1;
    StatusChannel(lookup_in({{kStatusVariable, listener.variable_for(0)}})).recovered();
    if (net::Socket::connect(name, 0, Seconds(5)).open()) return 2;
    // To this user, the first server is a stranger's that has taken the name.
    const net::Listener own(net::unguessable_name(name), 0);
    return net::connect_by_stem(name, Seconds(5)).open() ? 0 : 3;
  });
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(listener.receive().empty());
  const net::Socket own = net::Socket::connect(name, 0, Seconds(5));
  server.serve(Seconds(5), net::Wakeup(), [](auto& /*client*/) {});
  EXPECT_EQ(server.clients().size(), 1);
}

TEST(LocalSockets, AreFoundByANameThatNobodyCanTakeFirst) {
  const std::string stem = "@allstep-" + random_token();
  const std::string name = net::unguessable_name(stem);
  EXPECT_NE(name, net::unguessable_name(stem));
  const net::Listener of_another_job(net::unguessable_name(stem + '0'), 0);
  EXPECT_FALSE(net::connect_by_stem(stem, Seconds(5)).open());
  const net::Listener server(name, 0);
  EXPECT_TRUE(net::connect_by_stem(stem, Seconds(5)).open());
  EXPECT_FALSE(net::connect_by_stem(stem, Seconds(5), /*except=*/name).open());
}

TEST(LauncherStore, IsAnAddressOrAnError) {
  EXPECT_FALSE(launcher_store(lookup_in({})));
  EXPECT_EQ(launcher_store(lookup_in({{kStoreVariable, "@name"}}))->host, "@name");
  EXPECT_EQ(launcher_store(lookup_in({{kStoreVariable, "[::1]:7"}}))->port, 7);
  for (const char* text : {"host", "host:0", "host:x"}) {
    EXPECT_THROW(launcher_store(lookup_in({{kStoreVariable, text}})), Error) << text;
  }
}

}  // namespace
}  // namespace allstep::detail
