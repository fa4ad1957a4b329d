// What the monitor's hub tells the ranks of a large job.

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "collectives/monitor/hub.h"
#include "common/deadline.h"
#include "common/host.h"

namespace allstep::detail::monitor {
namespace {

TEST(Monitor, ReportsTheRanksThatMatterAmongAThousand) {
  std::vector<LateRank> late;
  late.reserve(1024);
  for (int rank = 0; rank < 1024; ++rank) late.push_back({rank, 9});
  late[500].started = 8;
  late[700].silent = true;
  late[900].extended_for = 2;
  late[901].extended_for = 3;
  std::set<int> ranks;
  for (const LateRank& one : worth_reporting(late)) ranks.insert(one.rank);
  EXPECT_LT(ranks.size(), 2 * kMostNamed);
  EXPECT_TRUE(std::ranges::includes(ranks, std::set{0, 500, 700, 900, 901}));
}

TEST(Monitor, AStatusIsShortHoweverManyRanksAreLate) {
  for (const int size : {8, 64}) {
    const std::string address = "@allstep-test-" + random_token();
    const Hub hub(address, size, "key");
    std::vector<net::Socket> sockets;
    for (int rank = 0; rank < size; ++rank) {
      sockets.push_back(net::Socket::connect(address, hub.port(), Seconds(10)));
      sockets.back().send(
          message(Kind::Hello, GuestList::ticket("key", rank) + Process::self().pack()));
    }
    std::string call;
    append_call(call, {.sequence = 1});
    sockets.back().send(call);

    std::size_t listed = 0;
    for (const Stopwatch stopwatch; listed == 0 && stopwatch.waited() < Seconds(30);) {
      sockets[0].wait(Seconds(1));
      take_messages(sockets[0], [&](Kind kind, wire::Reader& fields) {
        if (kind != Kind::Status) return;
        for (listed = 0; fields.more(); ++listed) LateRank::read(fields);
      });
    }
    EXPECT_GE(listed, std::min<std::size_t>(size - 1, kMostNamed));
    EXPECT_LE(listed, 2 * kMostNamed + 4);
  }
}

}  // namespace
}  // namespace allstep::detail::monitor
