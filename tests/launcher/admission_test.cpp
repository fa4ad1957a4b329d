// Who gets in at the store and at the ranks' ports.

#include <allstep/error.h>
#include <gtest/gtest.h>

#include <random>

#include "common/deadline.h"
#include "common/guest_list.h"
#include "common/store_client.h"
#include "common/store_protocol.h"
#include "common/store_server.h"

namespace allstep::detail {
namespace {

using store_protocol::Presence;
using store_protocol::Query;

class LockedStore : public testing::Test {
 protected:
  static constexpr Seconds kPatience{30};

  void SetUp() override {
    ASSERT_TRUE(member_.unlock("secret"));
    member_.set("key", "ours");
  }

  net::Socket dial() const { return net::Socket::connect("127.0.0.1", port_, kPatience); }
  StoreClient client() const {
    return {dial(), kPatience, [](bool silent) { throw Error(silent ? "silent" : "hung up"); }};
  }

  /// All that the store says before it hangs up.
  static std::string last_words(net::Socket& socket) {
    for (Deadline deadline(kPatience); socket.open() && !deadline.has_passed();)
      socket.wait(Seconds(0.1));
    EXPECT_FALSE(socket.open());
    return socket.inbox();
  }

  static std::string challenge_at(net::Socket& socket) {
    socket.send(wire::pack(Query::Check, std::uint64_t{1}, "key"));
    for (Deadline deadline(kPatience); !deadline.has_passed(); socket.wait(Seconds(0.1))) {
      wire::Reader in(socket.inbox());
      const auto presence = in.number<Presence>();
      std::string challenge = in.text();
      if (!in.ok()) continue;
      EXPECT_EQ(presence, Presence::Locked);
      socket.inbox().clear();
      return challenge;
    }
    throw Error("no challenge");
  }

  StoreServer server_{"secret", 2, Seconds(0)};
  int port_ = server_.listen("127.0.0.1");
  StoreClient member_ = client();
};

TEST_F(LockedStore, ServesNoRequestWithoutTheSecret) {
  for (const char* guess : {"", "secre", "secret "}) {
    StoreClient stranger = client();
    EXPECT_FALSE(stranger.unlock(guess));
    EXPECT_THROW(stranger.set("key", "theirs"), Error);
  }
  const std::string greeting = wire::pack(Query::Validate, store_protocol::kMagic);
  for (const std::string& request :
       {wire::pack(Query::Set, "key", "theirs"), wire::pack(Query::Get, "key"),
        wire::pack(Query::Delete, "key"), wire::pack(Query::Count),
        wire::pack(Query::Unlock, store_protocol::sign("secret", ""))}) {
    net::Socket stranger = dial();
    stranger.send(greeting + request);
    EXPECT_EQ(last_words(stranger), "");
  }
  EXPECT_EQ(member_.find("key"), "ours");
}

TEST_F(LockedStore, TakesASignatureOnlyOnTheConnectionThatItWasMadeFor) {
  net::Socket first = dial();
  net::Socket second = dial();
  const std::string signature = store_protocol::sign("secret", challenge_at(first));
  challenge_at(second);
  second.send(wire::pack(Query::Unlock, signature));
  EXPECT_EQ(last_words(second), wire::pack(Presence::Locked));
}

TEST_F(LockedStore, NoiseAndIdlersCostOnlyTheirOwnConnections) {
  std::mt19937 random(0);
  for (int first_byte = 0; first_byte < 256; ++first_byte) {
    std::string noise(5000, static_cast<char>(first_byte));
    std::generate(noise.begin() + 1, noise.end(), [&] { return static_cast<char>(random()); });
    net::Socket stranger = dial();
    stranger.send(noise);
    EXPECT_EQ(last_words(stranger), "");
  }
  std::vector<net::Socket> idlers(300);
  for (net::Socket& idler : idlers) idler = dial();
  EXPECT_EQ(last_words(idlers.front()), "");
  StoreClient latecomer = client();
  ASSERT_TRUE(latecomer.unlock("secret"));
  EXPECT_EQ(latecomer.find("key"), member_.find("key"));
}

TEST(GuestList, AdmitsEachRankOnceAndOnItsOwnTicket) {
  GuestList guests("key", 3);
  const auto admit = [&](const std::string& ticket) {
    wire::Reader in(ticket);
    return guests.admit(in);
  };
  const std::string ticket = GuestList::ticket("key", 1);
  for (const std::string& false_ticket :
       {GuestList::ticket("other", 1), GuestList::ticket("key", 3), GuestList::ticket("key", -1),
        '\2' + ticket.substr(1), ticket.substr(0, ticket.size() - 1), std::string()}) {
    EXPECT_EQ(admit(false_ticket), std::nullopt);
  }
  EXPECT_EQ(admit(ticket), 1);
  EXPECT_EQ(admit(ticket), std::nullopt);
  EXPECT_EQ(admit(GuestList::ticket("key", 2)), 2);
}

}  // namespace
}  // namespace allstep::detail
