// Compression between hosts: the codec, the choice to use it, and the collectives that do.

#include <gtest/gtest.h>

#include <bit>
#include <cfenv>
#include <random>

#include "collectives/messages/byte_planes.h"
#include "collectives/messages/link_probe.h"
#include "common/text.h"
#include "tests/collectives/expect_error.h"
#include "tests/collectives/simulated_network.h"

namespace allstep::detail::messages {
namespace {

using ByteVector = std::vector<std::byte>;
using Gradient = std::vector<float>;

constexpr std::array<std::size_t, 4> kWidths{1, 2, 4, 8};
constexpr std::uint32_t kFloat32Bits = 0xFFFFFFFF;
constexpr std::uint32_t kBFloat16Bits = 0xFFFF0000;

Gradient normal_numbers(std::minstd_rand& random, std::size_t count, std::uint32_t kept_bits) {
  std::normal_distribution<float> normal(0, 1e-3F);
  Gradient numbers(count);
  for (float& number : numbers) {
    number = std::bit_cast<float>(std::bit_cast<std::uint32_t>(normal(random)) & kept_bits);
  }
  return numbers;
}

/// Each plane is constant, has a few values, or is noise. Now and then a stretch is zero.
ByteVector mixed_planes(std::minstd_rand& random, std::size_t bytes, std::size_t width) {
  std::array<unsigned, 8> values{};
  for (unsigned& count : values) count = std::array{1, 3, 20, 256}[random() % 4];
  ByteVector data(bytes);
  for (std::size_t index = 0; index < bytes; ++index) {
    if (random() % 999 == 0) index += random() % 300;
    if (index < bytes) data[index] = static_cast<std::byte>(random() % values[index % width]);
  }
  return data;
}

/// In a vector of just that length, so that the address sanitizer sees a read past its end.
ByteVector compressed(Codec& codec, std::span<const std::byte> data, std::size_t width) {
  ByteVector room(data.size() + 1000);
  return {room.data(), room.data() + codec.compress(data, width, room).value()};
}

TEST(BytePlanes, HoldTheSameByteOfEachElementAtAnyLengthAndAlignment) {
  std::minstd_rand random(1);
  for (const std::size_t width : kWidths) {
    for (std::size_t count = 0; count < 140; ++count) {
      const ByteVector memory = mixed_planes(random, (count + count % 7) * width, 8);
      const std::span elements = std::span(memory).last(count * width);
      ByteVector planes(elements.size());
      split_planes(elements, width, planes.data());
      for (std::size_t byte = 0; byte < elements.size(); ++byte) {
        ASSERT_EQ(planes[byte % width * count + byte / width], elements[byte]);
      }
      ByteVector joined(elements.size());
      join_planes(planes.data(), width, joined);
      ASSERT_TRUE(std::ranges::equal(joined, elements)) << count << " of width " << width;
    }
  }
}

TEST(Codec, GivesBackEveryBitInPlaceOrSaysThatTheRoomIsTooShort) {
  std::minstd_rand random(2);
  Codec codec;
  int shrunk = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const std::size_t width = kWidths[trial % 4];
    const std::size_t bytes = (1 + random() % (2 << trial % 13)) * (trial % 5 == 0 ? 1 : width);
    const ByteVector data = mixed_planes(random, bytes, width);
    ByteVector message(bytes);
    const auto length = codec.compress(data, width, std::span(message).first(bytes - 1));
    if (!length) continue;
    ++shrunk;
    ASSERT_TRUE(codec.decompress(std::span(message).first(*length), width, message)) << trial;
    ASSERT_EQ(message, data) << trial;
  }
  EXPECT_GT(shrunk, 200);
  EXPECT_LT(shrunk, 600);
}

TEST(Codec, TakesAboutElevenBitsOfAGradientUnderAutocastAndTwentySevenWithout) {
  std::minstd_rand random(3);
  Codec codec;
  for (const auto& [kept, most] : {std::pair(kBFloat16Bits, 11.0), std::pair(kFloat32Bits, 27.0)}) {
    const Gradient numbers = normal_numbers(random, kEagerBetweenHosts / 4, kept);
    const std::size_t bytes = compressed(codec, std::as_bytes(std::span(numbers)), 4).size();
    EXPECT_LT(8 * bytes, most * numbers.size());
  }
}

TEST(Codec, RefusesAMessageOfAnotherSize) {
  std::minstd_rand random(4);
  Codec codec;
  const ByteVector message = compressed(codec, mixed_planes(random, 4000, 4), 4);
  for (const std::size_t bytes : {4, 1000, 3996, 3999, 4001, 4004, 65000}) {
    ByteVector data(bytes);
    EXPECT_FALSE(codec.decompress(message, 4, data)) << bytes;
  }
  ByteVector data(4000);
  for (std::size_t length = 0; length < message.size(); ++length) {
    ASSERT_FALSE(codec.decompress(ByteVector(message.data(), message.data() + length), 4, data));
  }
  EXPECT_TRUE(codec.decompress(message, 4, data));
}

/// Frames begin with their sizes, so half of the changes go near the start.
void damage(std::minstd_rand& random, ByteVector& message) {
  const std::size_t reach = random() % 2 == 0 ? message.size() : 16;
  const auto place = message.begin() + std::ptrdiff_t(random() % std::min(reach, message.size()));
  switch (random() % 5) {
    case 0:
      *place ^= static_cast<std::byte>(1 << random() % 8);
      break;
    case 1:
      std::fill_n(place, std::min<std::ptrdiff_t>(8, message.end() - place), std::byte{0xFF});
      break;
    case 2:
      message.erase(place + 1, message.end());
      break;
    case 3:
      std::generate(place, message.end(), [&] { return static_cast<std::byte>(random()); });
      break;
    default:
      const ByteVector frames = message;
      message.insert(place, frames.begin(), frames.end());
  }
}

// Damage to bytes that zstd only copies cannot be seen: the transport's checksums guard those.
TEST(Codec, SurvivesDamagedMessagesAndWritesOnlyWhatItAccepts) {
  constexpr std::byte kUntouched{0xA5};
  constexpr std::size_t kMargin = 64;
  std::minstd_rand random(5);
  int refused = 0;
  for (int sample = 0; sample < 200; ++sample) {
    Codec codec;  // Its planes are then just as long as the data.
    const std::size_t width = kWidths[sample % 4];
    const ByteVector data = mixed_planes(random, width * (1 + random() % 1500), width);
    const ByteVector intact = compressed(codec, data, width);
    ByteVector memory(data.size() + 2 * kMargin);
    const std::span target = std::span(memory).subspan(kMargin, data.size());
    for (int trial = 0; trial < 100; ++trial) {
      ByteVector message = intact;
      for (int changes = 0; changes <= trial % 3; ++changes) damage(random, message);
      std::ranges::fill(memory, kUntouched);
      if (codec.decompress(ByteVector(message), width, target)) {
        std::ranges::fill(target, kUntouched);
      } else {
        ++refused;
      }
      ASSERT_TRUE(memory == ByteVector(memory.size(), kUntouched)) << sample << ", " << trial;
    }
    ASSERT_TRUE(codec.decompress(intact, width, target));
    ASSERT_TRUE(std::ranges::equal(target, data));
  }
  EXPECT_GT(refused, 200 * 100 / 2);
}

/// The time of so many messages, over their time without compression.
double relative_time(CompressionAccount& account, int messages, double link_rate, double kept) {
  const Seconds plain(65000 / link_rate);
  const Seconds codec(50e-6);
  Seconds all{0};
  for (int message = 0; message < messages; ++message) {
    if (account.allows_compression()) {
      account.note_compressed((1 - kept) * plain, codec);
      all += kept * plain + codec;
    } else {
      account.note_uncompressed(plain);
      all += plain;
    }
  }
  return all / (messages * plain);
}

TEST(CompressionAccount, LosesLittleOnAFastLinkAndFollowsTheLinkAndTheData) {
  CompressionAccount account;
  EXPECT_LT(relative_time(account, 50'000, 3e9, 0.35), 1.01);
  EXPECT_LT(relative_time(account, 1'000, 30e6, 0.35), 0.38);
  EXPECT_LT(relative_time(account, 10'000, 30e6, 1), 1.01);
  EXPECT_LT(relative_time(account, 1'000, 60e6, 0.84), 0.89);
  EXPECT_LT(relative_time(account, 500'000, 3e9, 0.84), 1.01);
}

/// One letter for each rank's host.
class Cluster : public SimulatedNetwork {
 public:
  Cluster(std::string_view hosts, Compression compression)
      : SimulatedNetwork(names_of(hosts), 70'000, compression) {}

  std::vector<Gradient> outputs_of(Collective call, std::vector<Gradient> buffers) {
    std::vector<Collective> calls;
    for (Gradient& buffer : buffers) {
      call.buffer = {buffer.data(), buffer.size(), DataType::Float32};
      calls.push_back(call);
    }
    EXPECT_EQ(run(calls), std::ssize(calls));
    return buffers;
  }

  Traffic traffic() const {
    Traffic all;
    for (const Link& link : links) {
      all.bytes += link.traffic().bytes;
      all.compressed_bytes += link.traffic().compressed_bytes;
    }
    return all;
  }

 private:
  static std::vector<std::string> names_of(std::string_view letters) {
    std::vector<std::string> names;
    for (const char letter : letters) names.emplace_back(1, letter);
    return names;
  }
};

std::vector<Gradient> gradients(std::size_t ranks, std::size_t count, std::uint32_t kept_bits) {
  std::minstd_rand random(6);
  std::vector<Gradient> all(ranks);
  for (Gradient& gradient : all) gradient = normal_numbers(random, count, kept_bits);
  return all;
}

/// The order that a Schedule promises: the ranks of each host, and then the hosts.
Gradient sum_by_hosts(std::string_view hosts, const std::vector<Gradient>& inputs) {
  const auto add = [](Gradient& sum, const Gradient& addend) {
    sum.resize(addend.size());
    std::ranges::transform(sum, addend, sum.begin(), std::plus());
  };
  std::map<char, Gradient> of_hosts;
  for (std::size_t rank = 0; rank < hosts.size(); ++rank) add(of_hosts[hosts[rank]], inputs[rank]);
  Gradient sum;
  for (const auto& [host, addend] : of_hosts) add(sum, addend);
  return sum;
}

TEST(CompressedCollectives, GiveTheSameBitsInFewerBytes) {
  for (const std::string_view hosts : {"ab", "aabb", "abbb", "abab", "abc", "abaca"}) {
    const auto inputs = gradients(hosts.size(), hosts.size() * 70'001, kFloat32Bits);
    for (const Operation operation : {Operation::AllReduce, Operation::ReduceScatter,
                                      Operation::AllGather, Operation::Broadcast}) {
      const Collective call{.operation = operation, .root = 1};
      SCOPED_TRACE(concat(hosts, ": ", call.describe()));
      Cluster plain(hosts, Compression::Off);
      Cluster compressing(hosts, Compression::On);
      const auto outputs = compressing.outputs_of(call, inputs);
      EXPECT_TRUE(outputs == plain.outputs_of(call, inputs));
      EXPECT_EQ(compressing.traffic().bytes, plain.traffic().compressed_bytes);
      EXPECT_LT(compressing.traffic().compressed_bytes, 0.86 * plain.traffic().bytes);
      if (operation != Operation::AllReduce) continue;
      EXPECT_EQ(std::ranges::count(outputs, sum_by_hosts(hosts, inputs)), hosts.size());
    }
  }
}

TEST(CompressedCollectives, SendOnlyAddendsBetweenTwoHosts) {
  constexpr std::size_t kCount = 200'000;
  Cluster cluster("ab", Compression::On);
  cluster.outputs_of({Operation::AllReduce}, gradients(2, kCount, kBFloat16Bits));
  for (const SimulatedTransport& host : cluster.transports) EXPECT_LT(8 * host.bytes, 11 * kCount);
}

TEST(CompressedCollectives, SumAlikeOnBothHostsWhateverTheThreadsArithmetic) {
  const auto inputs = gradients(2, 50'000, kFloat32Bits);
  const Gradient sum = sum_by_hosts("ab", inputs);
  Cluster cluster("ab", Compression::On);
  std::fesetround(FE_UPWARD);
  const auto outputs = cluster.outputs_of({Operation::AllReduce}, inputs);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(std::ranges::count(outputs, sum), 2);
}

TEST(CompressedCollectives, FollowTheLinksRate) {
  const auto inputs = gradients(2, 200'000, kBFloat16Bits);
  const auto share_sent = [&](double rate) {
    Cluster cluster("ab", Compression::Auto);
    for (Link& link : cluster.links) link.set_rate(rate);
    for (int step = 0; step < 2; ++step) cluster.outputs_of({Operation::AllReduce}, inputs);
    return double(cluster.traffic().compressed_bytes) / double(cluster.traffic().bytes);
  };
  EXPECT_EQ(share_sent(0), 1);
  EXPECT_LT(share_sent(1e5), 0.35);
  EXPECT_EQ(share_sent(1e10), 1);
}

TEST(Link, NamesTheSenderOfAMessageThatDoesNotDecompress) {
  Cluster cluster("ab", Compression::Off);
  const ByteVector noise(50, std::byte{7});
  ByteVector data(4000);
  cluster.transports[1].send(0, 0, noise);
  cluster.links[0].receive(1, {}, data);
  test::expect_error<TransportError>([&] { cluster.links[0].has_finished(1); },
                                     {"from rank 1 is damaged", "50 bytes", "4000"});
}

TEST(LinkProbe, GivesAllRanksOneRate) {
  for (const std::string_view hosts : {"ab", "abbb", "abaca"}) {
    Cluster cluster(hosts, Compression::Auto);
    std::deque<LinkProbe> probes;
    for (std::size_t rank = 0; rank < hosts.size(); ++rank) {
      probes.emplace_back(cluster.transports[rank], cluster.links[rank], cluster.schedules[rank]);
      probes.back().begin({});
    }
    for (int turn = 0; turn < 100; ++turn) {
      for (LinkProbe& probe : probes) {
        if (probe.is_running()) probe.advance();
      }
    }
    EXPECT_GT(cluster.links[0].traffic().link_rate, 0) << hosts;
    for (const Link& link : cluster.links) {
      EXPECT_EQ(link.traffic().link_rate, cluster.links[0].traffic().link_rate) << hosts;
    }
  }
}

TEST(LinkProbe, ComesBeforeTheFirstLargeCollectiveAndThenSeldomAndBeforeSmallOnes) {
  const auto due_calls = [](std::string_view hosts, Compression compression) {
    Cluster cluster(hosts, compression);
    LinkProbe probe(cluster.transports[0], cluster.links[0], cluster.schedules[0]);
    std::vector<int> calls;
    for (int call = 0; call < 300; ++call) {
      const std::size_t bytes = call % 2 == 0 ? 100 : 16 << 20;
      if (probe.is_due_before({.buffer = {.count = bytes}})) calls.push_back(call);
    }
    return calls;
  };
  EXPECT_EQ(due_calls("ab", Compression::Auto), (std::vector{1, 10, 266}));
  EXPECT_TRUE(due_calls("aa", Compression::Auto).empty());
  EXPECT_TRUE(due_calls("ab", Compression::Off).empty());
}

}  // namespace
}  // namespace allstep::detail::messages
