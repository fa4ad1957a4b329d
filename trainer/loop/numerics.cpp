#include "trainer/loop/numerics.h"

#include <ATen/Context.h>

#include <cstdlib>

namespace allstep::trainer {

void set_numerics(const Config& config) {
  const TrainConfig& train = config.train;
  at::Context& context = at::globalContext();
  // LibTorch's own default lets convolutions round their inputs to 10 bits.
  context.setAllowTF32CuDNN(train.tf32);

  // The other defaults are ours too. Unless a key is given, what a custom worker has set stays.
  const auto given = [&](const char* key) { return config.document.find(key) != nullptr; };
  if (given("train.tf32")) context.setAllowTF32CuBLAS(train.tf32);
  if (given("train.cudnn_benchmark") || train.deterministic) {
    context.setBenchmarkCuDNN(train.cudnn_benchmark);
  }
  if (!given("train.deterministic")) return;
  context.setDeterministicCuDNN(train.deterministic);
  context.setDeterministicMkldnn(train.deterministic);
  context.setDeterministicAlgorithms(train.deterministic, /*warn_only=*/false);
  // Deterministic mode would also fill every new tensor, which costs a pass and changes no result.
  context.setDeterministicFillUninitializedMemory(false);
  if (train.deterministic) ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
}

}  // namespace allstep::trainer
