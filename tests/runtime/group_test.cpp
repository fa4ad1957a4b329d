// Sub-groups, later connections, and tensors of unusual layouts in Group's collectives.

#include <algorithm>
#include <optional>
#include <thread>

#include "common/text.h"
#include "runtime/comm/comm.h"
#include "tests/runtime/harness.h"
#include "tests/standin/standin.h"

namespace testing_allstep {
namespace {

using allstep::Group;
using Ids = std::vector<int>;

/// Collective. The job-wide ranks of a group's members, as their tensors tell them.
Ids members_of(const Group& group) {
  const Tensor all = group.all_gather(at::full({}, world().rank(), on_device(at::kInt))).cpu();
  return {all.data_ptr<int>(), all.data_ptr<int>() + all.numel()};
}

Ids ranks_where(const std::function<bool(int)>& chosen) {
  Ids ranks;
  for (int rank = 0; rank < world().size(); ++rank) {
    if (chosen(rank)) ranks.push_back(rank);
  }
  return ranks;
}

/// Collective. Ranks 1, 2, ..., so that no member's rank is its id.
std::optional<Group> all_but_the_first() {
  return world().split(world().rank() > 0 ? std::optional(7) : std::nullopt);
}

TEST(Split, GroupsRanksByColourInOrderAndLeavesTheWholeUsable) {
  const int color = world().rank() % 2 - 1;
  const Group part = world().split(color).value();
  const Ids expected = ranks_where([&](int rank) { return rank % 2 - 1 == color; });
  EXPECT_EQ(part.rank(), world().rank() / 2);
  EXPECT_EQ(part.size(), std::ssize(expected));
  EXPECT_EQ(part.local_rank(), part.rank());
  EXPECT_EQ(part.local_size(), part.size());
  EXPECT_EQ(part.device(), device());
  EXPECT_EQ(part.backend(), world().backend());
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_EQ(members_of(part), expected);
    EXPECT_EQ(std::ssize(members_of(world())), world().size());
  }
  const Tensor root = at::full({}, world().rank(), on_device());
  part.broadcast(root, part.size() - 1);
  EXPECT_EQ(root.item<double>(), expected.back());
  EXPECT_FALSE(world().split(std::nullopt));
}

TEST(Split, NestsAndOutlivesItsParent) {
  std::optional<Group> whole = Group::from_environment();
  const std::optional<Group> part =
      whole->split(world().rank() > 0 ? std::optional(0) : std::nullopt);
  whole.reset();
  world().barrier();
  ASSERT_EQ(part.has_value(), world().rank() > 0);
  if (!part) return;
  const Group inner = part->split(part->rank() / 2).value();
  const Ids expected =
      ranks_where([](int rank) { return rank > 0 && (rank - 1) / 2 == (world().rank() - 1) / 2; });
  EXPECT_EQ(members_of(inner), expected);
  EXPECT_EQ(inner.state().global_rank(inner.rank()), world().rank());
}

template <typename Norm>
struct NormalisedMlp : Mlp {
  explicit NormalisedMlp(Norm made) : norm(register_module("norm", std::move(made))) {
    to(device(), at::kDouble);
  }
  /// Of the first 23 rows, which is one batch.
  Tensor normalised_loss(const Tensor& x) {
    return (norm(hidden(x)).matmul((*this)["w2"]) + (*this)["b2"]).slice(0, 0, 23).sin().mean();
  }

  Norm norm;
};

TEST(Split, EachPartTrainsItsOwnReplicaAndSyncBatchNormAsOneProcessWould) {
  const int color = world().rank() % 2;
  const Group part = world().split(color).value();
  NormalisedMlp model(allstep::SyncBatchNorm(part, 19));
  NormalisedMlp reference{torch::nn::BatchNorm1d(19)};
  allstep::Replica replica(part, model, {.bucket_mb = kTinyBuckets});
  allstep::SGD optimizer(replica, {.lr = 0.1, .momentum = 0.9});
  torch::optim::SGD theirs(reference.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int step = 0; step < 3; ++step) {
    const Tensor x = batch_of(10 * color + step);
    const auto boundary = [&](std::int64_t rank) {
      return 23 * rank * rank / part.size() / part.size();
    };
    const Share share{boundary(part.rank()), boundary(part.rank() + 1) - boundary(part.rank())};
    optimizer.zero_grad();
    replica.backward(model.normalised_loss(share.of(x)), share.weight());
    optimizer.step();
    theirs.zero_grad();
    reference.normalised_loss(x).backward();
    theirs.step();
  }
  const auto expected = allstep::state_dict(reference);
  for (const auto& [name, tensor] : allstep::state_dict(model)) {
    const auto same_name = [&name = name](const auto& entry) { return entry.first == name; };
    EXPECT_TRUE(near(tensor, std::ranges::find_if(expected, same_name)->second)) << name;
  }
}

TEST(Split, AReplicaOfTheWholeMayNormaliseWithinPartsThoughSomeRanksHaveNoWeight) {
  const Group part = world().split(world().rank() / 2).value();
  NormalisedMlp model(allstep::SyncBatchNorm(part, 19));
  NormalisedMlp reference{torch::nn::BatchNorm1d(19)};
  allstep::Replica replica(world(), model, {.bucket_mb = kTinyBuckets});
  // Only the first rank of each pair has labels, but gradients reach the other's samples too.
  replica.backward(model.normalised_loss(batch_of(world().rank())), part.rank() == 0 ? 1 : 0);
  const int pairs = (world().size() + 1) / 2;
  for (int first = 0; first < world().size(); first += 2) {
    Tensor x = batch_of(first);
    if (first + 1 < world().size()) x = at::cat({x, batch_of(first + 1)});
    (reference.normalised_loss(x) / pairs).backward();
  }
  EXPECT_TRUE(same_gradients(model, reference));
}

TEST(Split, ErrorsOfGatherAndReplicaNameJobWideRanks) {
  const std::optional<Group> part = all_but_the_first();
  if (!part || part->size() == 1) return;
  const std::string last = allstep::detail::concat("rank ", world().size() - 1);
  const std::int64_t width = is_last_rank() ? 3 : 2;
  EXPECT_TRUE(
      throws([&] { allstep::gather(*part, normal({1, width}, 0)); }, {"rank 1: ", last + ": "}));
  Bag model{{"w", {width}}};
  EXPECT_TRUE(
      throws([&] { const allstep::Replica made(*part, model); }, {"rank 1 has", last + " has"}));
}

TEST(Split, AMismatchListsJobWideRanksAndTheGroupGoesOnOverANewConnection) {
  const std::optional<Group> part = all_but_the_first();
  if (!part) return;
  const Ids ids = ranks_where([](int rank) { return rank > 0; });
  if (part->size() > 1) {
    try {
      part->barrier(is_last_rank() ? allstep::Call().as_part_of_model("odd") : "usual");
      ADD_FAILURE() << "no mismatch";
    } catch (const allstep::MismatchError& error) {
      EXPECT_TRUE(error.in_model());
      Ids listed;
      for (const auto& call : error.calls()) listed.push_back(call.rank);
      EXPECT_EQ(listed, ids);
      EXPECT_TRUE(allstep::detail::contains(
          error.what(), allstep::detail::concat("rank ", ids.back(), ": #1 barrier \"odd")))
          << error.what();
    }
    EXPECT_THROW(part->state().throw_if_failed(), allstep::MismatchError);
  }
}

TEST(GroupTensors, BroadcastFillsOverlappingTensorsOrSaysWhyNot) {
  const auto values = [](int seed) { return normal({5}, seed); };
  for (const auto& overlap : std::vector<std::function<Tensor(const Tensor&)>>{
           [](const Tensor& of) { return of.expand({3, 5}); },
           [](const Tensor& of) { return of.unfold(0, 3, 1); }}) {
    const Tensor own = values(world().rank());
    EXPECT_TRUE(near(world().all_gather(overlap(own))[0], overlap(values(0)), 0));
    EXPECT_TRUE(throws([&] { world().all_reduce(overlap(own)); },
                       {"elements share memory", "contiguous()"}));
    world().broadcast(overlap(own));
    EXPECT_TRUE(near(own, values(0), 0));
  }
  if (world().rank() == 0) return world().broadcast(normal({3, 5}, 0));
  EXPECT_TRUE(
      throws([&] { world().broadcast(values(1).expand({3, 5})); }, {"elements share memory"}));
}

TEST(GroupTensors, AllReduceTakesInterleavedDimensionsThatDoNotMeet) {
  const Tensor memory = at::ones({8}, on_device());
  world().all_reduce(memory.as_strided({3, 2}, {2, 3}));
  const Tensor covered = at::tensor({1, 0, 1, 1, 1, 1, 0, 1}, at::kDouble);
  EXPECT_TRUE(near(memory, covered * (world().size() - 1) + 1, 0));
  EXPECT_TRUE(
      throws([&] { world().all_reduce(at::ones({16}, on_device()).as_strided({3, 3}, {2, 4})); },
             {"share memory"}));
}

TEST(GroupOnADevice, RefusesToBeCapturedAndLeavesTheCaptureValid) {
  if (!allstep::standin::is_standin(device())) GTEST_SKIP() << "needs the stand-in device";
  const Tensor x = at::ones({8}, on_device());
  world().all_reduce(x);  // The watchdog asks about it during the capture.
  allstep::standin::GraphCapture capture;
  const std::vector<std::string> remedy{"cannot be captured", "reduce-overhead",
                                        "make_graphed_callables"};
  EXPECT_TRUE(throws([&] { world().all_reduce(x); }, remedy));
  EXPECT_TRUE(throws([&] { world().barrier(); }, remedy));
  std::this_thread::sleep_for(std::chrono::milliseconds(60));
  EXPECT_TRUE(capture.end());
  world().all_reduce(x);
  EXPECT_EQ(x[0].item<double>(), world().size() * world().size());
}

}  // namespace
}  // namespace testing_allstep
