#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "common/address.h"
#include "common/cpus.h"
#include "launcher/cli/mpirun.h"
#include "launcher/cli/options.h"
#include "launcher/logs/screen.h"
#include "launcher/process/numa.h"

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

JobSpec parse(const std::string& line) {
  const Flags flags(split(line, " "), Flags::Style::BeforeProgram);
  JobSpec job = job_from_flags(flags, {.one_per_gpu = false});
  job.command = flags.rest();
  return job;
}

template <typename Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(exit_code_of(error), kUsageCode);
    return error.what();
  }
  return "accepted";
}

TEST(Flags, TakeEverySpellingThatTorchrunDoes) {
  for (const char* spelling : {"-n 3", "-n3", "-n=3", "--nproc-per-node 3", "--nproc_per_node=3",
                               "--nproc 3", "--nproc_per=3", "-n 9 -n 3", "-n 3 --"}) {
    const JobSpec job = parse(concat(spelling, " train.py -n 5 --help"));
    EXPECT_EQ(job.workers, 3) << spelling;
    EXPECT_EQ(job.command, (Words{"train.py", "-n", "5", "--help"})) << spelling;
  }
  EXPECT_EQ(parse("--duplicate_stdout_filters a,,b,c").logs.duplicate_filters[Stdout],
            (Words{"a,b", "c"}));
}

TEST(Flags, ArePickedOutFromAnotherProgramsFlags) {
  const Flags flags({"job.toml", "--set", "-n", "--restart", "-n", "4", "--trace"},
                    Flags::Style::AmongOthers, {"--set"});
  EXPECT_EQ(flags.text("nproc-per-node"), "4");
  EXPECT_EQ(flags.rest(), (Words{"job.toml", "--set", "-n", "--restart", "--trace"}));
}

TEST(Flags, ChooseTheRendezvous) {
  const auto place = [](const std::string& line) {
    const Rendezvous rendezvous = parse(line).rendezvous;
    return concat(net::name_endpoint(rendezvous.host, rendezvous.port), ' ',
                  rendezvous.node_rank.value_or(-1));
  };
  EXPECT_EQ(place(""), "127.0.0.1:0 0");
  EXPECT_EQ(place("--standalone --nnodes 1"), "127.0.0.1:0 -1");
  EXPECT_EQ(place("--rdzv-backend c10d --rdzv-endpoint elsewhere:0"), "127.0.0.1:0 -1");
  EXPECT_EQ(place("--nnodes 2 --node_rank 1 --master_addr [fd00::1]"), "[fd00::1]:29500 1");
  EXPECT_EQ(place("--nnodes 2 --node-rank 1 --rdzv-endpoint a:7"), "a:7 1");
  EXPECT_EQ(place("--nnodes 2 --rdzv-endpoint a"), "a:29400 -1");
  EXPECT_EQ(place("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint ::1"), "[::1]:29400 -1");
  EXPECT_EQ(
      parse("--rdzv-conf keep_alive_interval=0.5,keep_alive_max_attempt=4").rendezvous.silence, 2s);
}

TEST(Flags, ThatAreWrongOrCannotApplyAreNamed) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--max-restrats 3", "did you mean --max-restarts?"},
      {"--master 1", "could be --master-addr, --master-port"},
      {"-n", "-n needs a value"},
      {"--rdzv-id --nnodes=2", "--rdzv-id needs a value"},
      {"--standalone=0", "takes no value"},
      {"-n 0", "from 1 to 4096, not '0'"},
      {"-n 99999999999", "not '99999999999'"},
      {"-n xpu", "cannot count XPUs"},
      {"--nnodes 3:2", "MIN is more than MAX"},
      {"--nnodes 1:2", "need --rdzv-endpoint"},
      {"--nnodes 1:2 --rdzv-backend static", "needs --rdzv-backend c10d"},
      {"--nnodes 2 --standalone", "is for one node"},
      {"--nnodes 2 --node-rank 2", "from 0 to 1"},
      {"--nnodes 2 --master-port 0", "port 0"},
      {"--master-port 70000", "--master-port must be"},
      {"--rdzv-backend etcd", "etcd cannot apply"},
      {"--rdzv-conf store_type=file", "cannot apply"},
      {"--shutdown-timeout nan", "number of seconds"},
      {"--start-method spoon", "must be spawn, fork or forkserver"},
      {"--logs-specs mine", "mine cannot apply"},
      {"--event-log-handler console", "console cannot apply"},
      {"--signals-to-handle SIGKILL", "'SIGKILL' is none of"},
      {"--tee 4", "from 0 to 3"},
      {"-r 0:1,2", "LOCAL_RANK:STREAMS"}};
  for (const auto& [line, expected] : cases) {
    const std::string message = refusal([words = line] { parse(words); });
    EXPECT_TRUE(contains(message, expected)) << line << ": " << message;
  }
}

TEST(Endpoints, TakeIpv6WithOrWithoutBrackets) {
  for (const auto& [text, expected] : std::vector<std::pair<std::string, std::string>>{
           {"node-1.example:80", "node-1.example:80"},
           {" 10.0.0.1 ", "10.0.0.1:0"},
           {"::1", "[::1]:0"},
           {"[::1]", "[::1]:0"},
           {"[::1]:80", "[::1]:80"},
           {"fd00::1:80", "[fd00::1:80]:0"},
           {"::1:29400", "[::1]:29400"},
           {"[fe80::1%eth0]:80", "[fe80::1%eth0]:80"}}) {
    const auto [host, port] = parse_endpoint(text, "flag");
    EXPECT_EQ(net::name_endpoint(host, port.value_or(0)), expected);
  }
  for (const char* text :
       {"", ":80", "a:", "a:b", "a:65536", "[::1", "[a]:1", "tcp://a:1", "-oX"}) {
    EXPECT_THROW(parse_endpoint(text, "flag"), UsageError) << text;
  }
}

TEST(Hosts, ComeFromFilesAsEditorsSaveThem) {
  const auto read = [](std::string_view text) {
    std::string hosts;
    for (const auto& [name, workers] : parse_hostfile(text, "f"))
      hosts += concat(name, '*', workers, ' ');
    return hosts;
  };
  EXPECT_EQ(read("\xef\xbb\xbf# rack 1\r\na\r\n\r\n b\tslots = 4 # big\r\nc:2\r\nd\nd\nd"),
            "a*0 b*4 c*2 d*3 ");
  EXPECT_EQ(refusal([&] { read("a\nb gpus=2\n"); }),
            "f:2: expected HOST or HOST slots=N, not 'b gpus=2'");
  EXPECT_EQ(refusal([&] { read("# none\n"); }), "f names no host");
  EXPECT_EQ(refusal([&] { read({"\xff\xfex\0", 4}); }),
            "f:1: the line is not UTF-8; save the file as UTF-8");
  EXPECT_PRED2(contains, refusal([&] { read({"a\0b\0", 4}); }), R"('a\x00b\x00' is not HOST)");
}

TEST(Screen, ABarGivesWayAndComesBack) {
  Screen screen(true);
  Screen::Line bar{.prefix = "0|", .text = "\r1%\r2%"};
  Screen::Line other{.text = "hello"};
  screen.preview(bar);
  screen.finish(other);
  screen.preview(bar);
  bar.text += "\r";
  screen.finish(bar);
  EXPECT_EQ(screen.take(), "\r0|1%\r0|2%\r\x1b[Khello\n\r0|2%\r\n");
}

TEST(Screen, LastWordsWithoutALineEndAreKept) {
  Screen screen(true);
  Screen::Line line{.text = "first"};
  screen.release(line);
  screen.forget(line);
  line.text = "second";
  screen.release(line);
  EXPECT_EQ(screen.take(), "first\nsecond");
}

TEST(Screen, ShowsEveryLineWholeHoweverSourcesInterleave) {
  std::mt19937 random(2);
  Screen screen(true);
  std::array<Screen::Line, 3> lines{{{"a:"}, {"b:"}, {"c:"}}};
  Words expected;
  for (int step = 0; step < 3000; ++step) {
    Screen::Line& line = lines[random() % lines.size()];
    line.text += concat(step);
    if (random() % 3 == 0) {
      expected.push_back(line.prefix + line.text);
      screen.finish(line);
    } else if (random() % 2 == 0) {
      screen.preview(line);
    }
  }
  Words visible = split(screen.take(), "\n");
  visible.resize(expected.size());
  for (std::string& row : visible) row.erase(0, row.rfind('K') + 1);  // What was erased.
  EXPECT_EQ(visible, expected);
}

/// Two sockets, each of two NUMA nodes, each of two caches, each of one core with two threads.
TEST(Numa, BindsNearTheGpu) {
  const auto sysfs = std::filesystem::path(testing::TempDir()) / concat("allstep-sysfs-", getpid());
  const auto write = [&](const std::string& name, const auto& value) {
    std::filesystem::create_directories((sysfs / name).parent_path());
    std::ofstream(sysfs / name) << value << '\n';
  };
  for (int cpu = 0; cpu < 16; ++cpu) {
    const std::string folder = concat("devices/system/cpu/cpu", cpu, '/');
    const std::string siblings = concat(cpu % 8, ',', cpu % 8 + 8);
    write(folder + "topology/physical_package_id", cpu % 8 / 4);
    write(folder + "topology/thread_siblings_list", siblings);
    write(folder + "cache/index3/shared_cpu_list", siblings);
  }
  write("bus/pci/devices/a/local_cpulist", "0-1,8-9");
  write("bus/pci/devices/b/local_cpulist", "6-7,14-15");
  const auto bind = [&](const char* mode, int workers, const char* allowed = "0-15") {
    const std::vector<GpuInfo> gpus{{"a"}, {"b"}, {"a"}, {"a"}};
    Words lists;
    for (const auto& cpus :
         bind_near_gpus(parse_numa_binding(mode), workers, gpus, parse_cpu_list(allowed), sysfs)) {
      lists.push_back(join(cpus, ","));
    }
    return join(lists, " ");
  };
  EXPECT_EQ(bind("node", 2, "1-14"), "1,8,9 6,7,14");
  EXPECT_EQ(bind("socket", 2), "0,1,2,3,8,9,10,11 4,5,6,7,12,13,14,15");
  EXPECT_EQ(bind("exclusive", 3), "0,8 6,14,7,15 1,9");
  EXPECT_EQ(bind("core-complex", 4), "0,8 6,14 1,9 0,8");
  EXPECT_THROW(bind("exclusive", 4), UsageError);
  EXPECT_THROW(bind("node", 5), UsageError);
  EXPECT_THROW(bind("node", 2, "0-3"), UsageError);
  std::filesystem::remove_all(sysfs);
}

}  // namespace
}  // namespace allstep::launcher
