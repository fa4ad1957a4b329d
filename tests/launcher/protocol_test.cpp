#include <gtest/gtest.h>

#include <csignal>
#include <fstream>
#include <random>

#include "common/hmac.h"
#include "common/host.h"
#include "common/text.h"
#include "launcher/job/cause.h"
#include "launcher/job/coordinator.h"
#include "launcher/protocol/channel.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

namespace allstep::launcher {
namespace {

using namespace std::chrono_literals;

std::string conversation() {
  const std::vector<Message> messages{
      Hello{.challenge = "abc"},
      Join{.host = "b", .identity = "b", .max_nodes = 3, .workers = 2},
      Welcome{"proof", 5, 15},
      MemberRequest{.wait_ms = 5},
      MemberRequest{.rank = 1, .generation = 1, .has_state = true, .culprit = 0, .timed_out = true},
      MemberView{.generation = 1, .ids = {2, 0}, .first_joiner = 1},
      Kill{1},
      Replace{2, 1, 1},
      StacksWanted{StacksWanted::Late, {1}},
      Stall{0, 5},
      Stack{1, 1, "main thread\nf\n\n"},
      Idle{},
      Start{.master_addr = "::1", .master_port = 29500},
      Exit{.code = 1, .stderr_tail = "timeout", .blamed_rank = 1, .blamed_timed_out = true},
      Heartbeat{},
      Exit{.rank = 1, .code = 137, .signal = 9, .asked = true},
      Stop{.signal = SIGTERM},
      Leaving{SIGINT},
      Forward{SIGTSTP},
      Unreachable{"gone"},
      Idle{},
      Note{"text"},
      Finish{3, "report"}};
  std::string bytes;
  for (const Message& message : messages) bytes += encode(message);
  return bytes;
}

TEST(Messages, SurviveBeingCutAnywhere) {
  std::string arrived;
  std::string encoded_again;
  for (const char byte : conversation()) {
    arrived += byte;
    std::string_view unread = arrived;
    if (const auto message = decode(unread)) {
      encoded_again += encode(*message);
      arrived.clear();
    }
  }
  EXPECT_EQ(encoded_again, conversation());
}

TEST(Messages, HelloKeepsItsFormat) {
  EXPECT_EQ(to_hex(encode(Hello{.version = 1, .challenge = "x"})),
            "15000000" + ("0007000000" + to_hex("allstep")) + "01000000" + "0100000078");
}

TEST(Messages, BadOnesAreRefused) {
  for (const std::string& bytes :
       {std::string("GET / HTTP/1.1\r\n"), std::string("\1\x80\0\0", 4), std::string(4, '\0'),
        std::string("\1\0\0\0\x7f", 5), std::string("\5\0\0\0\x09\xff\xff\xff\xff", 9),
        std::string("\2\0\0\0\3\0", 6), encode(Join{.workers = 0}), encode(Join{.node_rank = 1}),
        encode(Start{.master_addr = std::string(1, '\0'), .master_port = 1}),
        encode(Stop{.signal = -9}), encode(Finish{256})}) {
    std::string_view unread = bytes;
    EXPECT_THROW(decode(unread), Error) << to_hex(bytes);
  }
}

// The target aborts if the parser or the coordinator breaks a rule.
TEST(Messages, SurviveFuzzing) {
  const std::string seed = conversation();
  if (const auto corpus = environment_variable("ALLSTEP_FUZZ_CORPUS"))
    std::ofstream(*corpus + "/seed") << seed;
  std::mt19937 random(1);
  for (int round = 0; round < 10'000; ++round) {
    std::string bytes = seed;
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const auto at = random() % bytes.size();
      if (random() % 4 == 0) {
        bytes.replace(at, random() % 8, seed.substr(random() % seed.size(), 1 + random() % 40));
      } else {
        bytes[at] = static_cast<char>(random() % 2 == 0 ? random() : random() % 4);
      }
    }
    ASSERT_NO_THROW(
        LLVMFuzzerTestOneInput(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()));
  }
}

TEST(Proofs, HmacMeetsRfc4231) {
  EXPECT_EQ(to_hex(hmac("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(to_hex(hmac(std::string(131, '\xaa'),
                        "Test Using Larger Than Block-Size Key - Hash Key First")),
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

TEST(Proofs, DependOnSecretChallengeAndContent) {
  const auto proof = node_proof("s", {.challenge = "a"}, {});
  EXPECT_TRUE(same_digest(proof, node_proof("s", {.challenge = "a"}, {.proof = proof})));
  EXPECT_FALSE(same_digest(proof, node_proof("t", {.challenge = "a"}, {})));
  EXPECT_FALSE(same_digest(proof, node_proof("s", {.challenge = "b"}, {})));
  EXPECT_FALSE(same_digest(proof, node_proof("s", {.challenge = "a"}, {.workers = 2})));
  EXPECT_FALSE(same_digest(proof, ""));
}

Exit failed(int rank, int code, const std::string& stderr_tail = "") {
  return {.rank = rank, .code = code, .stderr_tail = stderr_tail};
}

Exit blames(int rank, int code, int peer, bool timed_out = false) {
  return {.rank = rank, .code = code, .blamed_rank = peer, .blamed_timed_out = timed_out};
}

Exit killed(int rank, int signal, bool by_launcher) {
  return {.rank = rank,
          .code = signal_code(signal),
          .signal = signal,
          .asked = by_launcher,
          .ended_by_launcher = by_launcher};
}

TEST(Cause, IsWhereTheBlameEnds) {
  struct Case {
    std::vector<Exit> exits;
    int rank;
    int code;
    bool interrupted = false;
  };
  const std::vector<Case> cases{
      {{failed(2, 0), failed(1, 7), killed(0, SIGTERM, true), failed(3, 9)}, 1, 7},
      {{blames(0, 1, 2), blames(2, 1, 1), killed(1, SIGSEGV, false)}, 1, 139},
      {{failed(1, 0), blames(0, 3, 1)}, 1, 3},
      {{blames(0, 3, 1, true), killed(1, SIGKILL, true)}, 1, 3},
      {{failed(0, 1, "Connection closed by peer"), failed(1, 5, "ValueError")}, 1, 5},
      {{failed(0, 1, "Connection reset by peer"), killed(1, SIGTERM, true)}, 0, 1},
      {{blames(0, 4, 1), blames(1, 5, 0)}, 1, 5},
      {{blames(0, 4, 9)}, 0, 4},
      {{failed(0, 4, "(caused by rank 1)"), failed(1, 5)}, 0, 4},
      {{failed(0, 75), failed(1, 1, "disk full")}, 1, 1},
      {{failed(0, 75), killed(1, SIGTERM, true)}, 0, 75},
      {{failed(0, 75), killed(1, SIGKILL, true)}, 1, 137, true},
      {{blames(0, 1, 1), killed(1, SIGINT, true)}, 1, 130, true}};
  for (const auto& [exits, rank, code, interrupted] : cases) {
    const auto cause = find_cause(exits, interrupted);
    ASSERT_TRUE(cause);
    EXPECT_EQ(cause->culprit.rank, rank) << describe(*cause);
    EXPECT_EQ(cause->code(), code) << describe(*cause);
  }
  EXPECT_FALSE(find_cause({failed(0, 0), failed(1, 0)}, false));
}

TEST(Cause, QuotesReadableLines) {
  EXPECT_EQ(last_lines("10%\r20%\r\n\n\x1b[31mred\x1b[0m\a\r\nend"), "20%\nred\nend");
  const auto words = last_lines(std::string(5000, 'x') + " (caused by rank 12)\n");
  EXPECT_LT(words.size(), 700);
  EXPECT_TRUE(words.ends_with("x (caused by rank 12)"));
}

class Elastic : public testing::Test {
 protected:
  Elastic() { add(kOwnNode); }

  std::optional<std::string> add(NodeId id, int workers = 1, const std::string& role = "") {
    const std::string name = concat("host", id);
    return coordinator.admit(id, {.host = name,
                                  .role = role,
                                  .identity = name,
                                  .min_nodes = 2,
                                  .max_nodes = 3,
                                  .workers = workers});
  }

  void end(NodeId id, const Exit& exit) {
    coordinator.receive(id, exit);
    coordinator.receive(id, Idle{});
  }

  /// What each node is told next of this kind.
  template <typename Kind>
  std::map<NodeId, Kind> next(Duration time = {}) {
    coordinator.decide(Time() + time);
    std::map<NodeId, Kind> found;
    for (const auto& [id, message] : coordinator.take_outbox()) {
      if (const auto* wanted = std::get_if<Kind>(&message)) found[id] = *wanted;
    }
    return found;
  }

  JobSpec job{.rendezvous = {.min_nodes = 2, .max_nodes = 3}, .max_restarts = 1};
  Coordinator coordinator{job, 29500, Time()};
};

TEST_F(Elastic, WaitsForTheLastCall) {
  add(1);
  EXPECT_TRUE(next<Start>(1s).empty());
  EXPECT_TRUE(next<Start>(30s).empty());
  EXPECT_EQ(coordinator.deadline(), Time() + 31s);
  EXPECT_EQ(next<Start>(31s).size(), 2);
}

TEST_F(Elastic, DealsRanksToUnequalNodesAndRoles) {
  add(1, 4, "reader");
  add(2, 2);
  const Start last = next<Start>().at(2);
  EXPECT_EQ(std::tuple(last.first_rank, last.world_size, last.first_role_rank, last.role_size),
            std::tuple(5, 7, 1, 3));
}

TEST_F(Elastic, ASpareTakesALostNodesPlace) {
  for (const NodeId id : {1, 2, 3}) add(id);
  EXPECT_FALSE(next<Start>().contains(3));
  coordinator.lose(1, "gone");
  EXPECT_EQ(next<Stop>().size(), 2);
  end(0, killed(0, SIGTERM, true));
  EXPECT_TRUE(next<Start>().empty());
  end(2, killed(2, SIGTERM, true));
  const Start spare = next<Start>().at(3);
  EXPECT_EQ(std::tuple(spare.node_rank, spare.restarts, spare.generation), std::tuple(2, 1, 1));
}

TEST_F(Elastic, ALostNodeIsTheCauseOfItsPeersErrors) {
  job.max_restarts = 0;
  for (const NodeId id : {1, 2}) add(id);
  next<Start>();
  end(0, blames(0, 1, 2));
  end(1, killed(1, SIGTERM, true));
  coordinator.lose(2, "gone");
  EXPECT_EQ(next<Finish>().at(1).report, "lost node 2 (host2): gone");
}

TEST_F(Elastic, ANewNodeDoesNotDisturbAJobThatIsEnding) {
  add(1);
  next<Start>();
  next<Start>(30s);
  end(0, failed(0, 0));
  add(2);
  EXPECT_TRUE(next<Stop>().empty());
  end(1, failed(1, 0));
  EXPECT_EQ(next<Finish>().size(), 3);
}

TEST_F(Elastic, ANodeThatReconnectsIsCountedOnce) {
  add(1);
  EXPECT_FALSE(coordinator.admit(2, {.identity = "host1", .min_nodes = 2, .max_nodes = 3}));
  next<Start>();
  const auto starts = next<Start>(30s);
  EXPECT_EQ(starts.size(), 2);
  EXPECT_TRUE(starts.contains(2));
}

}  // namespace
}  // namespace allstep::launcher
