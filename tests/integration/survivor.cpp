// A training loop whose ranks die at the places that they are told.
//
//   survivor FOLDER STYLE [STEP:PLACE:RANK...]
//
// It writes all that it tracks to FOLDER/result.safetensors.

#include <allstep/allstep.h>
#include <torch/torch.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <set>
#include <string>

#include "common/text.h"

namespace {

namespace fs = std::filesystem;
using allstep::Value;

constexpr std::int64_t kSamples = 33;
constexpr std::int64_t kBatch = 7;  // 5 steps in an epoch.
constexpr std::int64_t kEpochs = 8;

struct Net : torch::nn::Module {
  explicit Net(const allstep::Group& group)
      : first(register_module("first", torch::nn::Linear(4, 6))),
        norm(register_module("norm", allstep::SyncBatchNorm(group, 6))),
        last(register_module("last", torch::nn::Linear(6, 1))) {
    to(at::kDouble);
  }

  at::Tensor forward(const at::Tensor& x) { return last(norm->forward(first(x)).tanh()); }

  torch::nn::Linear first;
  allstep::SyncBatchNorm norm;
  torch::nn::Linear last;
};

class Job {
 public:
  Job(fs::path folder, std::string style, std::set<std::string> faults)
      : folder_(std::move(folder)),
        style_(std::move(style)),
        faults_(std::move(faults)),
        replica_(group_, net_, {.seed = 1, .loss_scaling = allstep::LossScaling{4, 3}}),
        optimizer_(make_optimizer()),
        schedule_(*optimizer_, 2, 0.5),
        checkpoints_(group_,
                     {.directory = folder_ / "checkpoints",
                      .commit_copies = has("copies") ? std::optional(true) : std::nullopt}) {
    checkpoints_.track("model", replica_);
    checkpoints_.track("optimizer", *optimizer_);
    checkpoints_.track("schedule", schedule_);
    checkpoints_.track("sampler", sampler_);
    checkpoints_.track("metrics", metrics_);
    checkpoints_.track_per_sample("memory", memory_, 0);
    checkpoints_.track(
        "history", [this] { return Value(history_); },
        [this](const Value& saved) {
          history_ = saved.as<at::Tensor>();
          reach("recovery");
        });
    checkpoints_.track_per_rank(
        "seen", [this] { return Value(seen_); },
        [this](const Value& saved) { seen_ = saved.as<at::Tensor>(); },
        [this](const std::vector<Value>& all) {
          at::Tensor sum = at::zeros_like(seen_);
          for (const Value& of_rank : all) sum += of_rank.as<at::Tensor>();
          return Value(sum * (group_.rank() == 0 ? 1 : 0));
        });
  }

  int run() {
    checkpoints_.resume();
    const int code = checkpoints_.run([this] {
      for (auto epoch = sampler_.first_epoch(); epoch < kEpochs; ++epoch) {
        for (const auto& indices : sampler_.epoch(epoch)) {
          if (!iterate(at::tensor(indices, at::kLong))) return allstep::kStoppedExitCode;
        }
        evaluate();
        schedule_.step();
      }
      finish();
      return 0;
    });
    reach("after");
    return code;
  }

 private:
  bool has(const char* feature) const { return style_.find(feature) != std::string::npos; }

  std::unique_ptr<torch::optim::Optimizer> make_optimizer() {
    if (!has("stock")) {
      return std::make_unique<allstep::AdamW>(replica_,
                                              allstep::AdamWOptions{.lr = 0.02, .eps = 1e-4});
    }
    return std::make_unique<torch::optim::Adam>(net_.parameters(),
                                                torch::optim::AdamOptions(0.02).eps(1e-4));
  }

  /// Each fault happens once in a job.
  bool happens(const std::string& fault) const {
    return faults_.contains(fault) && fs::create_directory(folder_ / fault);
  }

  void reach(const std::string& place) {
    const std::string fault = allstep::detail::concat(step_, ':', place, ':', group_.rank());
    if (happens(fault)) std::raise(SIGKILL);
    if (happens(fault + ":freeze")) std::raise(SIGSTOP);
    if (faults_.contains(fault + ":throw")) throw std::runtime_error("a mistake in the program");
  }

  at::Tensor loss_on(const at::Tensor& indices, const at::Tensor& shift) {
    const at::Tensor x = (x_.index_select(0, indices) + shift).to(group_.device());
    const at::Tensor y = y_.index_select(0, indices).to(group_.device());
    return (net_.forward(x) - y).square().mean();
  }

  /// Returns false if the job has saved to stop.
  bool iterate(const at::Tensor& indices) {
    step_ = replica_.steps() / (has("twice") ? 2 : 1) + 1;
    const auto count = static_cast<double>(indices.numel());
    reach("start");
    at::Tensor shift = at::randn({4}, replica_.shared_generator(), at::kDouble) * 0.1;
    if (step_ % 5 > 1) shift = shift + memory_.cpu();
    memory_ = x_.index_select(0, indices) * 0.1;
    seen_.index_add_(0, indices, at::ones_like(indices));
    for (int pass = 0; pass < (has("twice") ? 2 : 1); ++pass) {
      optimizer_->zero_grad();
      at::Tensor loss = loss_on(indices, shift);
      if (!has("late")) metrics_.add("loss", loss.detach(), count);
      reach(pass == 0 ? "forward" : "second");
      // These overflow, and halve the loss scale.
      replica_.backward(step_ % 11 == 0 ? loss * INFINITY : loss, count);
      reach("backward");
      if (has("clip")) replica_.clip_grad_norm(0.5);
      optimizer_->step();
      if (has("late")) metrics_.add("loss", loss.detach(), count);
    }
    reach("update");
    if (has("tail") || (has("seldom") && step_ % 7 == 0)) {
      group_.barrier();
      reach("tail");  // All ranks have updated.
      group_.barrier();
      history_ += 1;
    }
    const std::string signal = allstep::detail::concat(step_, ":signal");
    happens(signal);  // The test sees that, and signals the launcher.
    bool stopping = stop_.requested();
    while (!stopping && faults_.contains(signal)) stopping = stop_.requested();
    if (stopping) reach("stopping");
    if (stopping || step_ % 4 == 0) checkpoints_.save(step_);
    reach("save");
    if (stopping) return false;
    checkpoints_.commit(step_);
    return true;
  }

  void evaluate() {
    net_.eval();
    const at::NoGradGuard no_grad;
    const double trained = metrics_.compute().at("loss").value;
    metrics_.reset();
    reach("evaluation");
    const at::Tensor mine = at::arange(group_.rank(), kSamples, group_.size());
    allstep::Metrics held_out(group_);
    held_out.add("loss", loss_on(mine, at::zeros({})), static_cast<double>(mine.numel()));
    const double tested = held_out.compute().at("loss").value;
    history_ =
        at::cat({history_, at::tensor({trained, tested, replica_.loss_scale()}, at::kDouble)});
    net_.train();
  }

  void finish() {
    reach("end");
    checkpoints_.save(kEpochs * sampler_.steps_per_epoch());
    checkpoints_.wait();
    allstep::NamedTensors result = allstep::state_dict(net_);
    result.emplace_back("history", history_);
    result.emplace_back("seen", group_.all_gather(seen_).sum(0));
    if (group_.rank() == 0) allstep::save_safetensors(folder_ / "result.safetensors", result);
  }

  fs::path folder_;
  std::string style_;
  std::set<std::string> faults_;
  at::Tensor x_ = at::randn({kSamples, 4}, at::kDouble);
  at::Tensor y_ = x_.sum(1, /*keepdim=*/true).sin();
  allstep::Group group_ = allstep::Group::from_environment();
  Net net_{group_};
  allstep::Replica replica_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  torch::optim::StepLR schedule_;
  allstep::DistributedSampler sampler_{group_, kSamples, {.batch_size = kBatch}};
  allstep::Metrics metrics_{group_};
  allstep::StopSignal stop_{group_};
  at::Tensor memory_;
  at::Tensor history_ = at::zeros({0}, at::kDouble);
  at::Tensor seen_ = at::zeros({kSamples}, at::kLong);
  allstep::Checkpoints checkpoints_;
  std::int64_t step_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  try {
    torch::manual_seed(0);
    return Job(argv[1], argv[2], {argv + 3, argv + argc}).run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
