// What every backend must do when all goes well.

#include <algorithm>
#include <bit>
#include <cstring>
#include <future>
#include <thread>

#include "common/deadline.h"
#include "common/text.h"
#include "tests/collectives/expect_error.h"
#include "tests/collectives/rig.h"

namespace allstep::test {
namespace {

using detail::concat;

constexpr std::array kTypes{DataType::Float32,  DataType::Float64, DataType::Float16,
                            DataType::BFloat16, DataType::Int8,    DataType::UInt8,
                            DataType::Int32,    DataType::Int64};
constexpr std::array kOps{ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max};
constexpr std::array<std::size_t, 4> kCounts{0, 1, 37, 10'007};
constexpr std::size_t kLarge = 1'000'003;

/// Buffers repeat after this many elements. It is prime, so a misplaced piece shows.
constexpr std::size_t kPeriod = 97;

template <typename Number>
Bytes bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// `value` must be exact in `type`.
Bytes encode(std::int64_t value, DataType type) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
  switch (type) {
    case DataType::Float32:
      return bytes_of(bits);
    case DataType::Float64:
      return bytes_of(static_cast<double>(value));
    case DataType::BFloat16:
      return bytes_of<std::uint16_t>(bits >> 16);
    case DataType::Float16:
      if (value == 0) return bytes_of<std::uint16_t>(0);
      return bytes_of<std::uint16_t>((bits >> 16 & 0x8000) |
                                     (((bits & 0x7FFFFFFF) >> 13) - (112 << 10)));
    case DataType::Int32:
      return bytes_of<std::int32_t>(value);
    case DataType::Int64:
      return bytes_of(value);
    default:
      return bytes_of<std::uint8_t>(value);
  }
}

/// The inputs of one collective: whole numbers, so that any order of summation gives the same bits.
struct Inputs {
  std::int64_t at(int of_rank, std::size_t index) const {
    const auto small =
        static_cast<std::int64_t>(detail::mix(salt * 64 + of_rank, index % kPeriod) % 21);
    // Each type gets values that another type of its width would get wrong.
    if (type == DataType::UInt8) return op == ReduceOp::Sum ? small : small * 12;
    if (type == DataType::Int32) return (small - 10) * 16'777'259;
    if (type == DataType::Int64) return (small - 10) * 9'007'199'254'740'997;
    return small - 10;
  }

  std::int64_t reduced_at(std::size_t index) const {
    std::int64_t result = at(0, index);
    for (int peer = 1; peer < size(); ++peer) {
      const std::int64_t value = at(peer, index);
      result = op == ReduceOp::Sum   ? result + value
               : op == ReduceOp::Min ? std::min(result, value)
                                     : std::max(result, value);
    }
    return result;
  }

  Bytes tile(std::size_t count, const std::function<std::int64_t(std::size_t)>& value) const {
    Bytes bytes;
    for (std::size_t index = 0; index < std::min(count, kPeriod); ++index) {
      bytes += encode(value(index), type);
    }
    while (bytes.size() < count * size_of(type)) bytes += bytes;
    bytes.resize(count * size_of(type));
    return bytes;
  }

  Bytes of(int of_rank, std::size_t count) const {
    return tile(count, [&](std::size_t index) { return at(of_rank, index); });
  }
  Bytes reduced(std::size_t count) const {
    return tile(count, [&](std::size_t index) { return reduced_at(index); });
  }

  DataType type = DataType::Float32;
  ReduceOp op = ReduceOp::Sum;
  std::uint64_t salt = 0;
};

testing::AssertionResult same(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin() << " of "
         << expected.size() << " is wrong";
}

class Conformance : public RankTest {
 protected:
  /// Starts a collective, and returns the function that waits for it and checks it.
  using Start = std::function<void()> (Conformance::*)(const Inputs&, std::size_t count);

  void SetUp() override { rig_ = connect(); }
  Communicator& communicator() { return rig_->communicator(); }
  Rig& rig() { return *rig_; }
  void close() { rig_.reset(); }

  void run_all_types_and_sizes(Start start, bool reduces) {
    std::uint64_t salt = 0;
    for (const DataType type : kTypes) {
      for (const ReduceOp op : kOps) {
        for (const std::size_t count : kCounts) (this->*start)({type, op, ++salt}, count)();
        if (!reduces) break;
      }
    }
    (this->*start)({DataType::Float32, ReduceOp::Sum, ++salt}, kLarge)();
    (this->*start)({DataType::BFloat16, ReduceOp::Sum, ++salt}, kLarge)();
  }

 public:
  std::function<void()> all_reduce(const Inputs& inputs, std::size_t count) {
    const Buffer buffer = rig_->upload(inputs.of(rank(), count), inputs.type);
    return checker(communicator().all_reduce(buffer, inputs.op), buffer, inputs.reduced(count));
  }

  std::function<void()> broadcast(const Inputs& inputs, std::size_t count) {
    const int root = static_cast<int>(inputs.salt % size());
    const Buffer buffer = rig_->upload(inputs.of(rank(), count), inputs.type);
    return checker(communicator().broadcast(buffer, root), buffer, inputs.of(root, count));
  }

  std::function<void()> all_gather(const Inputs& inputs, std::size_t count) {
    Bytes before;
    Bytes after;
    for (int peer = 0; peer < size(); ++peer) {
      after += inputs.of(peer, share_of(count));
      before += inputs.of(peer == rank() ? peer : size(), share_of(count));
    }
    const Buffer buffer = rig_->upload(before, inputs.type);
    return checker(communicator().all_gather(buffer), buffer, after);
  }

  std::function<void()> reduce_scatter(const Inputs& inputs, std::size_t count) {
    const std::size_t all = share_of(count) * size();
    const std::size_t bytes = share_of(count) * size_of(inputs.type);
    const Buffer buffer = rig_->upload(inputs.of(rank(), all), inputs.type);
    return checker(communicator().reduce_scatter(buffer, inputs.op), buffer,
                   inputs.reduced(all).substr(rank() * bytes, bytes), rank() * bytes);
  }

 private:
  static std::size_t share_of(std::size_t count) {
    return count == kLarge ? count / size() : count;
  }

  std::function<void()> checker(const detail::WorkPtr& work, const Buffer& buffer,
                                const Bytes& expected, std::size_t offset = 0) {
    return [=, this] {
      work->wait();
      EXPECT_TRUE(same(rig_->download(buffer).substr(offset, expected.size()), expected))
          << buffer.count << " " << name_of(buffer.type) << " on rank " << rank();
    };
  }

  std::unique_ptr<Rig> rig_;
};

TEST_P(Conformance, AllReduce) { run_all_types_and_sizes(&Conformance::all_reduce, true); }
TEST_P(Conformance, ReduceScatter) { run_all_types_and_sizes(&Conformance::reduce_scatter, true); }
TEST_P(Conformance, Broadcast) { run_all_types_and_sizes(&Conformance::broadcast, false); }
TEST_P(Conformance, AllGather) { run_all_types_and_sizes(&Conformance::all_gather, false); }

TEST_P(Conformance, AGatherBringsTheRootWhatIsFilled) {
  const int root = size() / 2;
  const Inputs inputs{DataType::UInt8};
  for (const std::size_t part : {16, 600'000}) {
    std::vector<std::size_t> filled(size());
    for (int peer = 0; peer < size(); ++peer) filled[peer] = part * peer / size() + peer % 2;
    Bytes before(part * size(), '\0');
    before.replace(part * rank(), part, inputs.of(rank(), part));
    const Buffer buffer = rig().upload(before, inputs.type);
    communicator().gather(buffer, root, filled)->wait();
    const Bytes after = rig().download(buffer);
    for (int peer = 0; rank() == root && peer < size(); ++peer) {
      EXPECT_TRUE(same(after.substr(part * peer, filled[peer]),
                       inputs.of(peer, part).substr(0, filled[peer])));
    }
  }
}

TEST_P(Conformance, BarrierHoldsAllUntilTheLastHasCome) {
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  for (int last = 0; last < size(); ++last) {
    if (rank() == last) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    const auto came = now();
    communicator().barrier()->wait();
    const auto went = now();
    EXPECT_GE(went, std::stoll(meet(std::to_string(came))[last]));
  }
}

TEST_P(Conformance, ManyInFlightMayBeAwaitedInAnyOrder) {
  constexpr std::array kStarts{&Conformance::all_reduce, &Conformance::broadcast,
                               &Conformance::all_gather, &Conformance::reduce_scatter};
  std::vector<std::function<void()>> checks;
  for (std::uint64_t salt = 0; salt < 64; ++salt) {
    const std::uint64_t choice = detail::mix(1, salt);
    checks.push_back((this->*kStarts[salt % 4])({kTypes[choice % 8], kOps[choice % 3], salt},
                                                choice % (salt % 7 < 2 ? 40'000 : 300)));
  }
  std::rotate(checks.begin(), checks.begin() + rank() * 13 % 64, checks.end());
  if (rank() % 2 == 0) std::ranges::reverse(checks);
  for (const auto& check : checks) check();
}

TEST_P(Conformance, ACollectiveSeesTheResultOfTheOneBefore) {
  const Inputs inputs{DataType::Float64};
  const std::size_t count = 5'003 * size();
  const Buffer buffer = rig().upload(inputs.of(rank(), count), inputs.type);
  const auto first = communicator().reduce_scatter(buffer, ReduceOp::Sum);
  communicator().all_gather(buffer)->wait();
  first->wait();
  EXPECT_TRUE(same(rig().download(buffer), inputs.reduced(count)));
}

TEST_P(Conformance, LeavesNeighbouringMemoryAlone) {
  const Inputs inputs{DataType::Int8};
  for (const std::size_t count : kCounts) {
    const Bytes margin(67, 'x');
    const Buffer whole =
        rig().upload((margin + inputs.of(rank(), count)).append(margin), inputs.type);
    Buffer middle = whole;
    middle.data = static_cast<char*>(whole.data) + margin.size();
    middle.count = count;
    communicator().all_reduce(middle, ReduceOp::Sum)->wait();
    EXPECT_TRUE(same(rig().download(whole), concat(margin, inputs.reduced(count), margin)));
  }
}

TEST_P(Conformance, AllRanksGetTheSameBitsOfAnInexactSum) {
  Bytes input;
  Bytes in_rank_order;
  const auto value = [](int of_rank, int index) { return 1.0F / float(3 + of_rank * 7 + index); };
  for (int index = 0; index < 9'001; ++index) {
    float sum = 0;
    for (int peer = 0; peer < size(); ++peer) sum += value(peer, index);
    input += bytes_of(value(rank(), index));
    in_rank_order += bytes_of(sum);
  }
  for (const std::size_t bytes : {std::size_t{400}, input.size()}) {
    const Buffer buffer = rig().upload(input.substr(0, bytes), DataType::Float32);
    communicator().all_reduce(buffer, ReduceOp::Sum)->wait();
    const Bytes sums = rig().download(buffer);
    EXPECT_TRUE(same(sums, meet(sums)[0]));
    // NCCL picks its own order, and several hosts each sum theirs first.
    if (communicator().backend() != "nccl" && !GetParam().name.ends_with("two_levels")) {
      EXPECT_TRUE(same(sums, in_rank_order.substr(0, bytes)));
    }
  }
}

TEST_P(Conformance, HoldsABufferUntilItsCollectiveHasEnded) {
  all_reduce({}, 5000)();  // NCCL waits for its peers on first use.
  Buffer buffer = rig().upload(Inputs{}.of(rank(), 5'000), DataType::Float32);
  const std::weak_ptr<void> memory = buffer.owner;
  if (rank() != 0) meet();
  const auto work = communicator().all_reduce(std::exchange(buffer, {}), ReduceOp::Sum);
  if (rank() == 0) {
    EXPECT_TRUE(size() == 1 || !memory.expired());
    meet();
  }
  work->wait();
  EXPECT_TRUE(memory.expired());
}

TEST_P(Conformance, GoesOnWhileItsCallerDoesSomethingElse) {
  const auto check = all_reduce({}, 300'001);
  // Rank 0 waits for its peers without waiting for the collective, which they cannot end alone.
  if (rank() == 0) meet();
  check();
  if (rank() != 0) meet();
}

TEST_P(Conformance, PollingNeverWaitsAndIsEnoughToEndACollective) {
  all_reduce({}, 5000)();  // NCCL waits for its peers on first use.
  const Inputs inputs;
  const Buffer buffer = rig().upload(inputs.of(rank(), 37), inputs.type);
  if (rank() != 0) meet();
  const auto work = communicator().all_reduce(buffer, ReduceOp::Sum);
  if (rank() == 0) {
    EXPECT_TRUE(size() == 1 || !work->poll());
    meet();
  }
  for (const detail::Stopwatch clock; !work->poll(); clock.pause(Seconds(1e-3))) {
    ASSERT_LT(clock.waited().count(), 60);
  }
  EXPECT_TRUE(same(rig().download(buffer), inputs.reduced(37)));
}

TEST_P(Conformance, AChainOfCollectivesRunsWithNobodyWaiting) {
  const auto other = connect();
  other->communicator().barrier()->wait();
  const Inputs inputs;
  const Buffer first = rig().upload(inputs.of(rank(), 37), inputs.type);
  const Buffer second = other->upload(inputs.of(rank(), 5), inputs.type);
  const auto ended = std::make_shared<std::promise<bool>>();
  communicator()
      .all_reduce(first, ReduceOp::Sum)
      ->then([&, ended](const std::exception_ptr& early) {
        other->communicator()
            .all_reduce(second, ReduceOp::Sum)
            ->then([=](const std::exception_ptr& late) { ended->set_value(!early && !late); });
      });
  EXPECT_TRUE(ended->get_future().get());
  EXPECT_TRUE(same(rig().download(first), inputs.reduced(37)));
  EXPECT_TRUE(same(other->download(second), inputs.reduced(5)));
  // The thread that ran the first link may still be inside `other`.
  close();
}

TEST_P(Conformance, OnlyTheProgramsThreadsDropABuffer) {
  Buffer buffer = rig().upload(Inputs{}.of(rank(), 37), DataType::Float32);
  const auto dropped_by = std::make_shared<std::thread::id>();
  buffer.owner = {buffer.data, [dropped_by, memory = buffer.owner](void*) {
                    *dropped_by = std::this_thread::get_id();
                  }};
  const auto ended = std::make_shared<std::promise<void>>();
  communicator().all_reduce(std::move(buffer), ReduceOp::Sum)->then([=](const auto&) {
    ended->set_value();
  });
  ended->get_future().wait();
  communicator().barrier()->wait();
  EXPECT_EQ(*dropped_by, std::this_thread::get_id());
}

TEST_P(Conformance, TwoCommunicatorsKeepApart) {
  const auto other = connect();
  const Inputs inputs{.salt = 5};
  const Buffer buffer = other->upload(inputs.of(rank(), 37), inputs.type);
  const auto check = all_reduce({.salt = 6}, 37);
  other->communicator().all_reduce(buffer, ReduceOp::Sum)->wait();
  check();
  EXPECT_TRUE(same(other->download(buffer), inputs.reduced(37)));
}

TEST_P(Conformance, ARefusedCallDoesNoHarm) {
  const Buffer buffer = rig().upload(Inputs{}.of(rank(), 7), DataType::Float32);
  expect_error<Error>([&] { communicator().broadcast(buffer, size())->wait(); },
                      {"the root must be", "conformance_test.cpp:"});
  all_reduce({}, 37)();
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace allstep::test
