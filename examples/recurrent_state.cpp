// An LSTM that forecasts 16 endless signals, and carries its state from one batch to the next.
//
// The state is [1, 16, 128], and DataParallel splits and joins it along the wrong dimension. Here
// the batch of 16 is global, each signal stays on its rank, and so does its part of the state.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <iostream>

#include "example.h"

namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t kSignals = 16;
constexpr std::int64_t kChunk = 8;  // Time steps per batch.
constexpr std::int64_t kTrainingChunks = 400;
constexpr std::int64_t kWidth = 128;
constexpr int kMicroBatches = 2;

struct State {
  Tensor hidden;  ///< [layers, batch, width]
  Tensor cell;
};

struct Forecaster : nn::Module {
  /// The mean error on a batch of chunks, and the state after them.
  std::pair<Tensor, State> forward(const Tensor& chunks, const State& state) {
    const auto [output, next] = lstm(chunks.slice(1, 0, -1), std::tuple(state.hidden, state.cell));
    return {torch::mse_loss(head(output), chunks.slice(1, 1)),
            {std::get<0>(next).detach(), std::get<1>(next).detach()}};
  }

  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(1, kWidth).batch_first(true)));
  nn::Linear head = register_module("head", nn::Linear(kWidth, 1));
};

double train(const allstep::Group& group, std::int64_t steps) {
  // Sample i is chunk i / 16 of signal i % 16. The last chunk of each is held out.
  const Tensor time = torch::arange((kTrainingChunks + 1) * kChunk + 1).unsqueeze(1);
  const Tensor signals = (time * (0.3 + torch::rand(kSignals))).sin();
  const Tensor chunks = signals.unfold(0, kChunk + 1, kChunk).reshape({-1, kChunk + 1, 1});

  Forecaster model;
  allstep::Replica replica(group, model);
  allstep::Adam optimizer(replica, {.lr = 0.005});

  const auto last = example::held_out(group, kTrainingChunks * kSignals, kSignals);
  const Tensor zeros = torch::zeros({1, std::ssize(last), kWidth}, group.device());
  State state{zeros.clone(), zeros.clone()};
  const allstep::DistributedSampler sampler(group, kTrainingChunks * kSignals,
                                            {.batch_size = kSignals, .shuffle = false});
  for (const auto& share : example::shares(sampler, steps)) {
    const auto inputs = example::rows(group, chunks, share).tensor_split(kMicroBatches);
    auto hidden = state.hidden.tensor_split(kMicroBatches, /*dim=*/1);
    auto cell = state.cell.tensor_split(kMicroBatches, /*dim=*/1);
    optimizer.zero_grad();
    replica.begin_step(kMicroBatches);
    for (int part = 0; part < kMicroBatches; ++part) {
      if (inputs[part].size(0) == 0) {
        replica.skip();
        continue;
      }
      const auto [loss, next] = model.forward(inputs[part], {hidden[part], cell[part]});
      replica.backward(loss);
      hidden[part] = next.hidden;
      cell[part] = next.cell;
    }
    optimizer.step();
    state = {torch::cat(hidden, 1), torch::cat(cell, 1)};
  }

  const allstep::Value all =
      allstep::gather(group, allstep::Dict{{"state", allstep::Tuple{state.hidden, state.cell}}},
                      {.dims = {{"state", 1}}, .indices = last});
  if (group.rank() == 0) std::cout << "state " << all["state"][0].as<Tensor>().sizes() << '\n';

  const torch::NoGradGuard no_grad;
  allstep::Metrics metrics(group);
  if (!last.empty()) {
    metrics.add("loss", model.forward(example::rows(group, chunks, last), {zeros, zeros}).first,
                last.size());
  }
  return metrics.compute()["loss"].value;
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 150, train); }
