// Tells the arms of a spiral apart when only some of its points have a label. One loss classifies
// the labelled points, and another takes the noise off all of them, so each has its own count.
#include <ATen/ATen.h>
#include <allstep/task.h>
#include <torch/nn/modules/linear.h>

#include <numbers>
#include <random>

namespace {

using allstep::Split;
using at::Tensor;

struct Net : torch::nn::Module {
  Net(std::int64_t width, std::int64_t classes)
      : first(register_module("first", torch::nn::Linear(2, width))),
        second(register_module("second", torch::nn::Linear(width, width))),
        classifier(register_module("classifier", torch::nn::Linear(width, classes))),
        denoiser(register_module("denoiser", torch::nn::Linear(width, 2))) {}

  Tensor features(const Tensor& points) { return second(first(points).relu()).relu(); }

  torch::nn::Linear first, second, classifier, denoiser;
};

class Spirals : public allstep::Task {
 public:
  explicit Spirals(allstep::TaskContext& context)
      : dtype_(context.dtype),
        points_(context.settings.get<std::int64_t>("points", 2000)),
        arms_(context.settings.get<std::int64_t>("arms")),
        labelled_(context.settings.get("labelled", 0.5)) {
    if (arms_ < 2) throw allstep::InputError("task.arms must be at least 2");
  }

  std::shared_ptr<torch::nn::Module> build_model() override {
    return net_ = std::make_shared<Net>(64, arms_);
  }

  std::int64_t size(Split split) const override {
    return split == Split::Train ? points_ : split == Split::Test ? points_ / 4 : 0;
  }

  allstep::Batch load(const allstep::Selection& selection) const override {
    const bool training = selection.split == Split::Train;
    std::vector<double> clean;
    std::vector<double> noise;
    std::vector<std::int64_t> labels;
    double with_label = 0;
    for (std::size_t i = 0; i < selection.indices.size(); ++i) {
      const std::int64_t index = selection.indices[i];
      std::mt19937_64 point(training ? index : points_ + index);
      std::uniform_real_distribution<double> fraction;
      const double radius = 0.2 + fraction(point);
      const double turns = radius + static_cast<double>(index % arms_) / static_cast<double>(arms_);
      clean.push_back(radius * std::cos(2 * std::numbers::pi * turns));
      clean.push_back(radius * std::sin(2 * std::numbers::pi * turns));
      const bool known = !training || fraction(point) < labelled_;
      labels.push_back(known ? index % arms_ : kUnknown);
      with_label += known ? 1 : 0;

      // New noise in each epoch, but the same whichever rank loads the point.
      std::mt19937_64 augmentation(selection.seeds[i]);
      std::normal_distribution<double> jitter(0, 0.03);
      noise.insert(noise.end(), {jitter(augmentation), jitter(augmentation)});
    }
    const Tensor points = at::tensor(clean, dtype_).view({-1, 2});
    return {.data = allstep::Dict{{"noisy", points + at::tensor(noise, dtype_).view({-1, 2})},
                                  {"clean", points},
                                  {"labels", at::tensor(labels, at::kLong)},
                                  {"with label", with_label}}};
  }

  allstep::Outcome compute(const allstep::Batch& batch) override {
    const Tensor features = net_->features(batch.data["noisy"].as<Tensor>());
    const Tensor logits = net_->classifier(features);
    const auto& labels = batch.data["labels"].as<Tensor>();
    const Tensor error = at::mse_loss(net_->denoiser(features), batch.data["clean"].as<Tensor>());
    const double with_label = batch.data["with label"].as<double>();
    const Tensor accuracy = logits.argmax(1).eq(labels).sum(at::kDouble) / with_label;
    return {.losses = {at::cross_entropy_loss(logits, labels, {}, at::Reduction::Mean, kUnknown),
                       error},
            .metrics = {{"accuracy", accuracy, with_label},
                        {"error", error, static_cast<double>(batch.samples)}}};
  }

  allstep::Dict predict(const allstep::Batch& batch) override {
    return {{"arm", net_->classifier(net_->features(batch.data["noisy"].as<Tensor>())).argmax(1)}};
  }

 private:
  static constexpr std::int64_t kUnknown = -100;

  at::ScalarType dtype_;
  std::int64_t points_;
  std::int64_t arms_;
  double labelled_;
  std::shared_ptr<Net> net_;
};

}  // namespace

int main(int argc, char** argv) { return allstep::run_task<Spirals>(argc, argv); }
