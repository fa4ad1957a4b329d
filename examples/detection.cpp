// A detector that takes a list of images of different sizes and returns two losses.
//
// DataParallel's scatter cuts each image along its channels. Here a sample is never split. One loss
// is a mean over pixels and the other over boxes, of which an image, or a whole share, may have
// none.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <iostream>

#include "example.h"

namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t kTraining = 400;
constexpr std::int64_t kHeldOut = 50;

struct Sample {
  Tensor image;    ///< [3, height, width]
  Tensor centres;  ///< [boxes, 2]
  Tensor radii;    ///< [boxes]
};

/// Noise with up to two bright squares.
Sample draw_sample() {
  const auto between = [](int low, int high) { return torch::randint(low, high, {}).item<int>(); };
  const Tensor image = torch::randn({3, between(10, 18), between(10, 18)}) / 5;
  const int boxes = between(0, 3);
  Sample sample{image, torch::empty({boxes, 2}, torch::kLong), torch::empty({boxes})};
  for (int box = 0; box < boxes; ++box) {
    const int radius = between(1, 3);
    const int row = between(radius, static_cast<int>(image.size(1)) - radius);
    const int column = between(radius, static_cast<int>(image.size(2)) - radius);
    image.narrow(1, row - radius, 2 * radius + 1).narrow(2, column - radius, 2 * radius + 1) += 1;
    sample.centres[box] = torch::tensor({row, column});
    sample.radii[box] = radius;
  }
  return sample;
}

struct Detector : nn::Module {
  /// For each pixel, whether a box is centred there, and its radius.
  Tensor maps(const Tensor& image) { return layers->forward(image.to(parameters()[0].device())); }

  /// The loss of each pixel, and of each box.
  std::pair<Tensor, Tensor> forward(const std::vector<Sample>& samples) {
    const Tensor nothing = parameters()[0].new_empty({0});
    std::vector<Tensor> of_pixels{nothing};
    std::vector<Tensor> of_boxes{nothing};
    for (const auto& [image, centres, radii] : samples) {
      const Tensor output = maps(image);
      const std::vector<at::indexing::TensorIndex> places{centres.select(1, 0),
                                                          centres.select(1, 1)};
      const Tensor truth = torch::zeros_like(output[0]).index_put_(places, 1);
      of_pixels.push_back(
          torch::binary_cross_entropy_with_logits(output[0], truth, {}, {}, at::Reduction::None)
              .flatten());
      of_boxes.push_back((output[1].index(places) - radii.to(output.device())).square());
    }
    return {torch::cat(of_pixels), torch::cat(of_boxes)};
  }

  nn::Sequential layers = register_module(
      "layers", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 12, 5).padding(2)), nn::GELU(),
                               nn::Conv2d(nn::Conv2dOptions(12, 2, 3).padding(1))));
};

double train(const allstep::Group& group, std::int64_t steps) {
  std::vector<Sample> data(kTraining + kHeldOut);
  std::ranges::generate(data, draw_sample);
  const auto samples_of = [&](const example::Indices& share) {
    std::vector<Sample> samples;
    for (const std::int64_t index : share) samples.push_back(data[index]);
    return samples;
  };

  Detector model;
  allstep::Replica replica(group, model);
  allstep::AdamW optimizer(replica, {.lr = 0.005});

  const allstep::DistributedSampler sampler(group, kTraining, {.batch_size = 8});
  for (const auto& share : example::shares(sampler, steps)) {
    const auto [of_pixels, of_boxes] = model.forward(samples_of(share));
    optimizer.zero_grad();
    // The mean of no boxes is NaN, and counts for nothing.
    replica.backward(of_pixels.mean() + of_boxes.mean());
    optimizer.step();
  }

  const torch::NoGradGuard no_grad;
  const auto share = example::held_out(group, kTraining, kHeldOut);
  allstep::List found;
  for (const Sample& sample : samples_of(share)) {
    const Tensor output = model.maps(sample.image);
    const Tensor is_centre = output[0].sigmoid() > 0.1;
    found.emplace_back(
        allstep::Dict{{"centres", is_centre.nonzero()}, {"radii", output[1].index({is_centre})}});
  }
  const allstep::Value all = allstep::gather(group, found, {.to = 0, .indices = share});
  for (std::size_t image = 0; image < 3 && group.rank() == 0; ++image) {
    std::cout << "image " << image << ": " << all[image]["radii"].as<Tensor>().size(0)
              << " candidates for " << data[kTraining + image].radii.size(0) << " boxes\n";
  }

  allstep::Metrics metrics(group);
  const auto [of_pixels, of_boxes] = model.forward(samples_of(share));
  metrics.add("centre", of_pixels.mean(), of_pixels.size(0));
  metrics.add("radius", of_boxes.mean(), of_boxes.size(0));
  auto means = metrics.compute();
  return means["centre"].value + means["radius"].value;
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 200, train); }
