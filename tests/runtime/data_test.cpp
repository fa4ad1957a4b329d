// What goes into a model and what comes out: the sampler, collation, gather and metrics.

#include <chrono>
#include <numeric>
#include <thread>

#include "tests/runtime/harness.h"
#include "tests/runtime/shares_of.h"

namespace testing_allstep {
namespace {

using allstep::Dict;
using allstep::DistributedSampler;
using allstep::gather;
using allstep::List;
using allstep::Ragged;
using allstep::Tuple;
using allstep::Value;
using Indices = DistributedSampler::Indices;

/// Puts the shares of `ranks` samplers together again.
std::vector<Indices> global_batches(int ranks, std::int64_t size,
                                    const allstep::SamplerOptions& options) {
  std::vector<Indices> batches(DistributedSampler(world(), size, options).steps_per_epoch());
  for (int rank = 0; rank < ranks; ++rank) {
    const std::vector<Indices> shares = shares_of(rank, ranks, size, options, 3);
    EXPECT_EQ(shares.size(), batches.size());
    for (std::size_t step = 0; step < shares.size(); ++step) {
      for (std::size_t sample = 0; sample < shares[step].size(); ++sample) {
        const std::size_t position = rank + sample * ranks;
        batches[step].resize(std::max(batches[step].size(), position + 1), -1);
        batches[step][position] = shares[step][sample];
      }
    }
  }
  return batches;
}

TEST(Sampler, GivesEveryWorldSizeTheSameBatchesAndEachSampleOnce) {
  for (const std::int64_t size : {0, 1, 7, 24, 25}) {
    for (const std::int64_t batch : {1, 4, 30}) {
      const allstep::SamplerOptions options{.batch_size = batch, .min_batch = (batch + 1) / 2};
      const std::vector<Indices> batches = global_batches(1, size, options);
      for (const int ranks : {2, 3, 5}) EXPECT_EQ(global_batches(ranks, size, options), batches);
      Indices seen;
      for (const Indices& indices : batches)
        seen.insert(seen.end(), indices.begin(), indices.end());
      Indices all(size);
      std::iota(all.begin(), all.end(), 0);
      EXPECT_TRUE(std::ranges::is_permutation(seen, all));
    }
  }
}

TEST(Sampler, KeepsDropsOrMergesAShortLastBatch) {
  const auto last = [](allstep::SamplerOptions options) {
    options.batch_size = 4;
    options.shuffle = false;
    return global_batches(3, 9, options).back();
  };
  EXPECT_EQ(last({}), Indices{8});
  EXPECT_EQ(last({.drop_last = true}), (Indices{4, 5, 6, 7}));
  EXPECT_EQ(last({.min_batch = 2}), (Indices{4, 5, 6, 7, 8}));
  EXPECT_TRUE(throws([] { DistributedSampler(world(), 9, {.batch_size = 0}); }, {"batch_size"}));
}

TEST(Sampler, SeeksIntoAnEpoch) {
  DistributedSampler sampler(world(), 10, {.batch_size = 3});
  const std::vector<Indices> whole = sampler.epoch(1);
  sampler.seek(6);
  EXPECT_EQ(sampler.first_epoch(), 1);
  EXPECT_TRUE(sampler.epoch(0).empty());
  EXPECT_EQ(sampler.epoch(1), std::vector(whole.begin() + 2, whole.end()));
  EXPECT_EQ(sampler.epoch(2).size(), 4);
}

TEST(Sampler, WithoutASeedFollowsTheFirstRanksManualSeed) {
  const auto orders = [](const allstep::Group& group, std::uint64_t seed) {
    at::manual_seed(seed);
    std::vector<Indices> found;
    found.reserve(2);
    for (int sampler = 0; sampler < 2; ++sampler) {
      found.emplace_back();
      for (const Indices& share : DistributedSampler(group, 30, {})) {
        const Value all = gather(group, List(share.begin(), share.end()));
        found.back().push_back(all[std::size_t{0}].as<std::int64_t>());
      }
    }
    return found;
  };
  const std::vector<Indices> together = orders(world(), 1 + world().rank());
  EXPECT_EQ(together, orders(*world().split(world().rank()), 1));
  EXPECT_NE(together[0], together[1]);
  EXPECT_NE(together[0], orders(world(), 2)[0]);
}

struct Numbers : torch::data::Dataset<Numbers> {
  torch::data::Example<> get(std::size_t index) override {
    return {at::full({}, static_cast<std::int64_t>(index), at::kLong), at::zeros({})};
  }
  std::optional<std::size_t> size() const override { return 9; }
};

TEST(Sampler, PlugsIntoADataLoaderAndReshufflesByItself) {
  for (const std::size_t workers : {0, 2}) {
    DistributedSampler sampler(world(), 9, {.batch_size = 4, .seed = 5});
    const auto loader =
        torch::data::make_data_loader(Numbers().map(allstep::Stack()), sampler,
                                      torch::data::DataLoaderOptions().workers(workers));
    for (int passes = 0; const int epoch : {0, 1, 2, 1, 2}) {
      // As a resume does, after the loader has made its copy.
      if (++passes == 4) sampler.seek(4);
      std::vector<Indices> shares;
      for (const auto& batch : *loader) {
        const auto* first =
            batch.data.defined() ? batch.data.const_data_ptr<std::int64_t>() : nullptr;
        shares.emplace_back(first, first + (batch.data.defined() ? batch.data.numel() : 0));
      }
      EXPECT_EQ(shares, sampler.epoch(epoch));
    }
  }
}

TEST(LoopTimer, CountsTheTimeInADataLoader) {
  const bool is_slow = world().rank() == world().size() - 1;
  const auto slowly = [&](torch::data::Example<> sample) {
    if (is_slow) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return sample;
  };
  DistributedSampler sampler(world(), 9, {.batch_size = 9, .seed = 5});
  const auto loader = torch::data::make_data_loader(
      Numbers().map(torch::data::transforms::Lambda<torch::data::Example<>>(slowly)), sampler,
      torch::data::DataLoaderOptions());
  allstep::LoopTimer timer(world());
  for ([[maybe_unused]] const auto& batch : *loader) world().barrier();
  const std::string summary = timer.summary();
  EXPECT_NE(summary.find("on rank " + std::to_string(world().size() - 1) + '\n'), std::string::npos)
      << summary;
  EXPECT_EQ(summary.find("data: 0.0 s"), std::string::npos) << summary;
}

TEST(Collate, PadsAndGivesLengths) {
  const auto [data, lengths] = allstep::pad_collate({at::tensor({1, 2, 3}), at::tensor({4})}, -1);
  EXPECT_TRUE(near(data, at::tensor({1, 2, 3, 4, -1, -1}).view({2, 3}), 0));
  EXPECT_TRUE(near(lengths, at::tensor({3L, 1L}), 0));
  EXPECT_TRUE(throws([] { allstep::pad_collate({at::ones({2, 3}), at::ones({2, 4})}); },
                     {"sequence 1 is [2, 4]"}));
}

TEST(Group, ReducesBroadcastsAndStacksTensorsWithAnyStrides) {
  const int ranks = world().size();
  const Tensor columns = (normal({4, 6}, 1) * (world().rank() + 1)).t();
  world().all_reduce(columns);
  EXPECT_TRUE(near(columns, normal({4, 6}, 1).t() * (ranks * (ranks + 1) / 2)));
  const Tensor flags = at::full({3}, is_last_rank(), on_device(at::kBool));
  EXPECT_EQ(world().all_gather(flags).sum().item<int>(), 3);
  world().broadcast(flags, ranks - 1);
  EXPECT_TRUE(flags.all().item<bool>());
  EXPECT_TRUE(throws([&] { world().all_reduce(flags); }, {"cannot reduce Bool"}));
}

TEST(Gather, JoinsNestedValuesAndPlainNumbers) {
  const Tensor logits = normal({9, 5}, 1);
  const Share share = uneven(9);
  List words;
  for (std::int64_t row = share.begin; row < share.begin + share.count; ++row) {
    words.emplace_back("w\xff" + std::to_string(row));
  }
  const Value joined = gather(world(), Dict{{"out", Tuple{share.of(logits), 0.5, Value()}},
                                            {"words", words},
                                            {"loss", at::full({}, world().rank(), at::kHalf)},
                                            {"nan", NAN}});
  EXPECT_TRUE(near(joined["out"][0].as<Tensor>(), logits, 0));
  ASSERT_EQ(joined["out"][1].as<List>().size(), world().size());
  EXPECT_EQ(joined["out"][1][0].as<double>(), 0.5);
  EXPECT_TRUE(joined["out"][2].is_none());
  ASSERT_EQ(joined["words"].as<List>().size(), 9);
  EXPECT_EQ(joined["words"][8].as<std::string>(),
            "w\xff"
            "8");
  EXPECT_TRUE(near(joined["loss"].as<Tensor>(), at::arange(world().size(), at::kHalf), 0));
  EXPECT_TRUE(std::isnan(joined["nan"][0].as<double>()));
}

TEST(Gather, CaptionsOfDifferentLengthsArePaddedKeptOrRefused) {
  const auto scores = [](int rank) { return normal({64, rank == 0 ? 171 : 151, 7}, rank); };
  const Value mine = Dict{{"decoder", Tuple{scores(world().rank())}}};
  const int last = world().size() - 1;

  const Tensor padded =
      gather(world(), mine, {.ragged = Ragged::Pad, .padding = -1})["decoder"][0].as<Tensor>();
  ASSERT_EQ(padded.sizes(), (at::IntArrayRef{64 * world().size(), 171, 7}));
  EXPECT_TRUE(near(padded.narrow(0, 64 * last, 64),
                   at::constant_pad_nd(scores(last), {0, 0, 0, last == 0 ? 0 : 20}, -1), 0));

  const Value kept = gather(world(), mine, {.ragged = Ragged::Keep})["decoder"][0];
  ASSERT_EQ(kept.as<List>().size(), 64 * world().size());
  EXPECT_TRUE(near(kept[64 * last + 3].as<Tensor>(), scores(last)[3], 0));

  if (world().size() == 1) return;
  EXPECT_TRUE(throws([&] { gather(world(), mine, {.to = 0}); },
                     {"data_test.cpp:", "\"decoder/0\"", "rank 0: Double[64, 171, 7]",
                      "rank 1: Double[64, 151, 7]"}));
}

TEST(Gather, RecurrentStateHasABatchDimensionOfItsOwnAndComesBackInOrder) {
  const Tensor state = normal({1, 16, 128}, 1);
  const Tensor output = normal({16, 10}, 2);
  const Indices indices = DistributedSampler(world(), 16, {.batch_size = 16}).epoch(0)[0];
  const Tensor rows = at::tensor(indices).to(device());
  const Value mine =
      Dict{{"output", output.index_select(0, rows)},
           {"state", Tuple{state.index_select(1, rows), -state.index_select(1, rows)}}};
  const Value joined = gather(world(), mine, {.dims = {{"state", 1}}, .indices = indices});
  EXPECT_TRUE(near(joined["output"].as<Tensor>(), output, 0));
  EXPECT_TRUE(near(joined["state"][0].as<Tensor>(), state, 0));
  EXPECT_TRUE(near(joined["state"][1].as<Tensor>(), -state, 0));
  EXPECT_TRUE(throws([&] { gather(world(), mine, {.indices = indices}); },
                     {"\"state/0\"", "one sample for each index"}));
}

TEST(Gather, DetectionsStayWholeAndReachOneRank) {
  const Indices indices = DistributedSampler(world(), 3, {.batch_size = 3, .seed = 1}).epoch(0)[0];
  List mine;
  for (const std::int64_t image : indices) {
    // One image is far larger, so that the ranks' messages cannot be padded to one size.
    mine.emplace_back(Dict{{"image", normal({3, 20 + image, image == 2 ? 9000 : 30}, image)},
                           {"boxes", normal({image, 4}, image)}});
  }
  const Value joined = gather(world(), mine, {.to = world().size() - 1, .indices = indices});
  ASSERT_EQ(joined.is_none(), !is_last_rank());
  for (std::int64_t image = 0; is_last_rank() && image < 3; ++image) {
    EXPECT_EQ(joined[image]["image"].as<Tensor>().size(1), 20 + image);
    EXPECT_TRUE(near(joined[image]["boxes"].as<Tensor>(), normal({image, 4}, image), 0));
  }
}

TEST(Gather, RanksWithoutSamplesPassNothingOrSomethingEmpty) {
  const Tensor rows = normal({2, 3}, 1);
  for (const Value& empty : {Value(), Value(Dict{}), Value(Dict{{"x", at::empty({0})}})}) {
    const Value joined = gather(world(), is_last_rank() ? Dict{{"x", rows}} : empty);
    EXPECT_TRUE(near(joined["x"].as<Tensor>(), rows, 0));
  }
  EXPECT_TRUE(gather(world(), Value()).is_none());
  EXPECT_EQ(gather(world(), at::empty({0, 4})).as<Tensor>().sizes(), (at::IntArrayRef{0, 4}));
  if (world().size() == 1) return;
  EXPECT_TRUE(throws([&] { gather(world(), is_last_rank() ? Value(rows) : List{1}); },
                     {"kinds differ", "rank 0: list"}));
  EXPECT_TRUE(
      throws([&] { gather(world(), Dict{{is_last_rank() ? "a" : "b", 1}}); }, {"keys differ"}));
}

TEST(Metrics, AreMeansOverAllSamples) {
  allstep::Metrics metrics(world());
  for (int step = 0; step < 4; ++step) {
    const Share share = uneven(23, step);
    metrics.add("mean", share.of(batch_of(step)).mean(), share.weight());
  }
  if (is_last_rank()) metrics.add("rare", 2.5, 4);
  metrics.add("none", 1.0, 0);
  auto means = metrics.compute();
  const Tensor all = at::cat({batch_of(0), batch_of(1), batch_of(2), batch_of(3)});
  EXPECT_NEAR(means["mean"].value, all.mean().item<double>(), kExact);
  EXPECT_EQ(means["mean"].weight, 92);
  EXPECT_EQ(means["rare"].value, 2.5);
  EXPECT_TRUE(std::isnan(means["none"].value));
}

}  // namespace
}  // namespace testing_allstep
