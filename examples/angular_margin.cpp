// A face-style classifier with several inputs and several outputs, one of them a plain number.
//
// DataParallel cannot gather a number, and its replicas forget the counter that anneals it. Here
// outputs stay on their rank, and the replica counts the steps.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <iostream>

#include "example.h"

namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t kTraining = 2000;
constexpr std::int64_t kHeldOut = 301;
constexpr std::int64_t kPeople = 20;

struct Output {
  Tensor embeddings;
  Tensor logits;
  double margin;  ///< Grows during training, and is 0 in evaluation.
};

struct Recogniser : nn::Module {
  Output forward(const Tensor& faces, const Tensor& people, std::int64_t step) {
    const Tensor embeddings = nn::functional::normalize(layers->forward(faces));
    const Tensor cosines = embeddings.matmul(nn::functional::normalize(centres).t());
    const double margin = is_training() ? 0.3 * step / (step + 50.0) : 0;
    const Tensor angles = cosines.clamp(-0.9999, 0.9999).acos();
    const Tensor is_own = people.unsqueeze(1) == torch::arange(kPeople, people.options());
    return {embeddings, 12 * torch::where(is_own, angles + margin, angles).cos(), margin};
  }

  nn::Sequential layers =
      register_module("layers", nn::Sequential(nn::Linear(32, 64), nn::GELU(), nn::Linear(64, 16)));
  Tensor centres = register_parameter("centres", torch::randn({kPeople, 16}));
};

double train(const allstep::Group& group, std::int64_t steps) {
  const Tensor people = torch::randint(kPeople, {kTraining + kHeldOut}, torch::kLong);
  const Tensor faces =
      torch::randn({kPeople, 32}).index({people}) + torch::randn({people.size(0), 32});

  Recogniser model;
  allstep::Replica replica(group, model);
  allstep::SGD optimizer(replica, {.lr = 0.05, .momentum = 0.9});

  const allstep::DistributedSampler sampler(group, kTraining, {.batch_size = 64});
  for (const auto& share : example::shares(sampler, steps)) {
    const Tensor labels = example::rows(group, people, share);
    const Output output =
        model.forward(example::rows(group, faces, share), labels, replica.steps());
    optimizer.zero_grad();
    replica.backward(torch::cross_entropy_loss(output.logits, labels));
    optimizer.step();
  }

  model.eval();
  const torch::NoGradGuard no_grad;
  const auto share = example::held_out(group, kTraining, kHeldOut);
  const Output mine = model.forward(example::rows(group, faces, share),
                                    example::rows(group, people, share), replica.steps());
  const allstep::Value all = allstep::gather(
      group,
      allstep::Dict{
          {"embeddings", mine.embeddings}, {"logits", mine.logits}, {"margin", mine.margin}},
      {.indices = share});
  if (group.rank() == 0) {
    std::cout << "embeddings " << all["embeddings"].as<Tensor>().sizes() << ", margin "
              << all["margin"][0].as<double>() << '\n';
  }
  return torch::cross_entropy_loss(all["logits"].as<Tensor>(), people.slice(0, kTraining))
      .item<double>();
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 200, train); }
