// An LSTM that captions scenes, with captions of different lengths.
//
// Each rank decodes to its own longest caption, so DataParallel cannot join the outputs. Here they
// need no joining for the loss, and gather() pads them or keeps them ragged.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <iostream>

#include "example.h"

namespace nn = torch::nn;
namespace rnn = torch::nn::utils::rnn;
using torch::Tensor;

namespace {

constexpr std::int64_t kTraining = 1280;
constexpr std::int64_t kHeldOut = 128;
constexpr std::int64_t kObjects = 8;
constexpr std::int64_t kEdge = kObjects;  // The word before and after a caption.
constexpr std::int64_t kWidth = 48;

/// A scene has up to two objects of each kind, and its caption names them one by one.
struct Scenes {
  Scenes() {
    const Tensor counts = torch::randint(3, {kTraining + kHeldOut, kObjects});
    features = counts.to(torch::kDouble).matmul(torch::randn({kObjects, 32})) / 4;
    const Tensor edge = torch::full({1}, kEdge, torch::kLong);
    for (const Tensor& scene : counts.to(torch::kLong).unbind()) {
      captions.push_back(torch::cat({edge, torch::repeat_interleave(scene), edge}));
    }
  }

  Tensor features;
  std::vector<Tensor> captions;
};

struct Captioner : nn::Module {
  /// Scores for each next word: [batch, longest in this batch, vocabulary].
  Tensor forward(const Tensor& features, const Tensor& words, const Tensor& lengths) {
    const Tensor inputs = embedding(words) + scene(features).unsqueeze(1);
    const auto packed = rnn::pack_padded_sequence(inputs, lengths, true, false);
    const auto outputs = std::get<0>(lstm->forward_with_packed_input(packed));
    return head(std::get<0>(rnn::pad_packed_sequence(outputs, true)));
  }

  nn::Linear scene = register_module("scene", nn::Linear(32, kWidth));
  nn::Embedding embedding = register_module("embedding", nn::Embedding(kObjects + 1, kWidth));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(kWidth, kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kObjects + 1));
};

double train(const allstep::Group& group, std::int64_t steps) {
  const Scenes data;
  Captioner model;
  allstep::Replica replica(group, model);
  allstep::AdamW optimizer(replica, {.lr = 0.01});
  const auto caption = [&](const example::Indices& share) {
    std::vector<Tensor> captions;
    for (const std::int64_t index : share) captions.push_back(data.captions[index]);
    const auto [padded, lengths] = allstep::pad_collate(captions, /*padding=*/-100);
    const Tensor words = padded.to(group.device());
    const Tensor scores =
        model.forward(example::rows(group, data.features, share), words.clamp_min(0), lengths - 1);
    return std::pair(torch::cross_entropy_loss(scores.transpose(1, 2), words.slice(1, 1)), scores);
  };

  const allstep::DistributedSampler sampler(group, kTraining, {.batch_size = 64});
  for (const auto& share : example::shares(sampler, steps)) {
    optimizer.zero_grad();
    share.empty() ? replica.skip() : replica.backward(caption(share).first);
    optimizer.step();
  }

  const torch::NoGradGuard no_grad;
  const auto share = example::held_out(group, kTraining, kHeldOut);
  const auto [loss, scores] = caption(share);
  const auto padded =
      allstep::gather(group, scores, {.ragged = allstep::Ragged::Pad, .indices = share});
  const auto ragged =
      allstep::gather(group, scores, {.ragged = allstep::Ragged::Keep, .indices = share});
  if (group.rank() == 0) {
    std::cout << "scores " << padded.as<Tensor>().sizes() << ", or ragged a list of "
              << ragged.as<allstep::List>().size() << '\n';
  }
  std::int64_t words = 0;
  for (const std::int64_t index : share) words += data.captions[index].size(0) - 1;
  allstep::Metrics metrics(group);
  metrics.add("loss", loss, words);
  return metrics.compute()["loss"].value;
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 100, train); }
