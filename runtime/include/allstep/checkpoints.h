#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace allstep {

class Optimizer;

struct CheckpointOptions {
  std::filesystem::path directory;
  int keep = 3;  ///< The latest ones. The best one is kept too.
};

/// Saves a job as it runs, and resumes it on any number of ranks.
///
/// All ranks track the same things under the same names, and these must outlive the last save() or
/// resume(). They are restored in the order in which they were tracked. The default random
/// generators are always saved.
class Checkpoints {
 public:
  /// Collective. Makes the directory, checks that all ranks share it, and locks it against other
  /// jobs.
  Checkpoints(const Group& group, const CheckpointOptions& options, const Call& call = {});
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  /// Finishes a save that is under way, but can only warn if it fails: call wait().
  ~Checkpoints();

  /// A Replica, DistributedSampler or Metrics.
  void track(const std::string& name, detail::Stateful& object);
  void track(const std::string& name, Optimizer& optimizer);
  /// A stock optimizer.
  void track(const std::string& name, torch::optim::Optimizer& optimizer);
  /// The count of a scheduler's steps. The rate that it has reached is the optimizer's state.
  void track(const std::string& name, torch::optim::LRScheduler& scheduler);
  /// State that is the same on all ranks. Its tensors come back on the CPU. `restore` may throw to
  /// refuse the checkpoint.
  void track(const std::string& name, std::function<Value()> save,
             std::function<void(const Value&)> restore);
  /// State with an entry along `dim` for each sample of this rank's share, such as an LSTM's. It is
  /// split anew as the sampler splits a batch. A rank with no share may leave it undefined.
  void track_per_sample(const std::string& name, at::Tensor& state, std::int64_t dim);

  /// Collective. Restores the latest sound checkpoint and returns its step, or nothing if there are
  /// no checkpoints. Warns about each damaged one, and throws if all are.
  std::optional<std::int64_t> resume(const Call& call = {});

  /// Collective; call it between steps. Copies the state and writes it in the background, after the
  /// save before has ended. `step` is the number of batches done. The lowest `score` is the best.
  /// Saving a step again replaces it, and keeps its score unless there is a new one.
  void save(std::int64_t step, std::optional<double> score = std::nullopt, const Call& call = {});

  /// Collective. Returns once the last save is on disk, and throws on all ranks if it failed.
  void wait(const Call& call = {});

  /// Collective. Deletes the checkpoints in the directory, and nothing else.
  void clear(const Call& call = {});

  /// The folder of the checkpoint with the lowest score, among those on disk.
  std::optional<std::filesystem::path> best() const;

 protected:
  /// What the destructor does, for bindings to languages that may never run it.
  void finish_writing();

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// The tensors that were tracked as `name` in the checkpoint `folder`: for a replica, its state
/// dict.
NamedTensors read_checkpoint(const std::filesystem::path& folder, const std::string& name);

}  // namespace allstep
