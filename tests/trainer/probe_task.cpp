// A custom task that reports, as metrics, what the trainer has done around it.

#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <allstep/task.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "tests/standin/standin.h"
#include "trainer/tasks/module.h"

namespace allstep {
namespace {

class ProbeTask : public Task {
 public:
  explicit ProbeTask(TaskContext& context)
      : device_(context.group.device()),
        scale_(context.settings.get("scale", 1.0)),
        fails_(context.settings.get<std::int64_t>("failing_rank", -1) == context.group.rank()),
        slow_(context.settings.get<std::int64_t>("slow_rank", -1) == context.group.rank()),
        folder_(context.settings.get<std::filesystem::path>("folder", {})),
        held_out_(context.settings.get<std::int64_t>("held_out", 0)),
        opens_(context.settings.get<std::string>("opens", "")),
        input_(context.input) {
    if (!folder_.empty() && context.group.rank() == 0 && std::filesystem::remove(folder_ / "crash"))
      std::_Exit(1);
  }

  std::shared_ptr<torch::nn::Module> build_model() override {
    weight_ = root_.parameter("weight", at::ones({4}));
    return root_.module();
  }

  std::int64_t size(Split split) const override {
    if (split != Split::Train && held_out_ > 0) return held_out_;
    return split == Split::Validation ? 0 : 40;
  }

  Batch load(const Selection& selection) const override {
    // A test makes this folder to hold up the pass over a split, and sees when that has begun.
    const std::filesystem::path gate = folder_ / std::to_string(static_cast<int>(selection.split));
    if (!folder_.empty() && std::filesystem::exists(gate)) {
      std::filesystem::create_directory(gate / "reached");
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
    }
    if (!opens_.empty() && !std::ifstream(input_ / opens_)) throw InputError("no " + opens_);
    const std::int64_t samples = std::ssize(selection.indices);
    return {at::ones({samples, 4}), {static_cast<double>(samples)}};
  }

  Outcome compute(const Batch& batch) override {
    Outcome outcome{{batch.data.as<at::Tensor>().mul(weight_).mul(scale_).square().mean()}};
    if (slow_) std::this_thread::sleep_for(std::chrono::milliseconds(5) * batch.weights[0]);
    if (fails_) {
      outcome.losses[0].register_hook([](const at::Tensor&) { throw Error("backward broke"); });
    }
    const auto report = [&](const char* name, double value) {
      outcome.metrics.push_back({name, at::scalar_tensor(value, at::kDouble), 1});
    };
    const at::Context& context = at::globalContext();
    report("tf32_convolutions", context.allowTF32CuDNN());
    report("tf32_products", context.allowTF32CuBLAS());
    report("benchmark", context.benchmarkCuDNN());
    report("deterministic", context.deterministicAlgorithms() && context.deterministicCuDNN());
    if (!standin::is_standin(device_)) return outcome;

    // Both are since the last call.
    const std::int64_t waits = counter_ ? counter_->host_waits() : 0;
    counter_.emplace();
    const c10::StreamId stream =
        c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_).id();
    constexpr int kPooled = 32;
    const auto taken = stream_ ? (stream - *stream_ - 1 + kPooled) % kPooled : 0;
    stream_ = stream;
    report("streams_taken", static_cast<double>(taken));
    report("host_waited", waits > 0);
    return outcome;
  }

  Dict predict(const Batch& batch) override {
    return {{"sum", batch.data.as<at::Tensor>().sum(1)}};
  }

 private:
  at::Device device_;
  double scale_;
  bool fails_;
  bool slow_;
  std::filesystem::path folder_;
  std::int64_t held_out_;
  std::string opens_;  ///< A file below --input, which is opened only as samples are loaded.
  std::filesystem::path input_;
  trainer::Node root_;
  at::Tensor weight_;
  std::optional<standin::Counter> counter_;
  std::optional<c10::StreamId> stream_;
};

}  // namespace
}  // namespace allstep

int main(int argc, char** argv) { return allstep::run_task<allstep::ProbeTask>(argc, argv); }
