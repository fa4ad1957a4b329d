// A model that returns its loss, and a loss with parameters of its own.
//
// DataParallel turns the loss into a vector, whose mean is wrong when the shares differ in size.
// Here the replica reads from each rank's loss how many samples it is the mean of.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <iostream>

#include "example.h"

namespace nn = torch::nn;
using torch::Tensor;

namespace {

constexpr std::int64_t kTraining = 1001;  // The last batch has one sample, so most ranks get none.
constexpr std::int64_t kHeldOut = 200;

/// Two regression tasks, balanced by the noise that the model learns to expect in each.
struct TwoTasks : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& y) {
    const Tensor errors = (layers->forward(x) - y).square().mean(0);
    return (errors / log_variances.exp() + torch::softplus(log_variances)).sum();
  }

  nn::Sequential layers =
      register_module("layers", nn::Sequential(nn::Linear(4, 64), nn::Tanh(), nn::Linear(64, 2)));
  Tensor log_variances = register_parameter("log_variances", torch::zeros(2));
};

double train(const allstep::Group& group, std::int64_t steps) {
  const Tensor x = torch::randn({kTraining + kHeldOut, 4});
  const Tensor y = x.matmul(torch::randn({4, 2})).tanh() * 2 +
                   torch::randn({x.size(0), 2}) * torch::tensor({0.05, 0.3});

  TwoTasks model;
  allstep::Replica replica(group, model);
  allstep::AdamW optimizer(replica, {.lr = 0.01});
  const auto loss_on = [&](const example::Indices& share) {
    return model.forward(example::rows(group, x, share), example::rows(group, y, share));
  };

  const allstep::DistributedSampler sampler(group, kTraining, {.batch_size = 50});
  for (const auto& share : example::shares(sampler, steps)) {
    optimizer.zero_grad();
    if (share.empty()) {
      replica.skip();
    } else {
      replica.backward(loss_on(share));
    }
    optimizer.step();
  }

  const torch::NoGradGuard no_grad;
  const auto share = example::held_out(group, kTraining, kHeldOut);
  allstep::Metrics metrics(group);
  metrics.add("loss", loss_on(share), share.size());
  if (group.rank() == 0) {
    const Tensor noise = (model.log_variances / 2).exp();
    std::cout << "learnt noise scales " << noise[0].item() << " and " << noise[1].item() << '\n';
  }
  return metrics.compute()["loss"].value;
}

}  // namespace

int main(int argc, char** argv) { return example::run(argc, argv, 300, train); }
