#pragma once

#include <allstep/detail/stateful.h>
#include <allstep/group.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace allstep {

class Optimizer;

namespace detail {

/// This rank's part of a tensor that the user's program has spread over the ranks.
struct TensorShard {
  std::string key;
  at::Tensor elements;  ///< Flat, and empty on a rank that has none.
  ShardInfo place;
  at::Tensor local;  ///< Saved in place of `elements` if the ranks' parts make up no one tensor.
};

/// State of the user's, in any language.
struct TrackedValue {
  struct Taken {
    Value state;
    Value trained;   ///< If this differs between ranks, each one's state is kept, with a warning.
    Value compared;  ///< If this does, each rank's state is kept.
    std::vector<TensorShard> shards;  ///< Tensors that `state` refers to by their keys.
    NamedTensors unsharded;  ///< The other tensors of a state with shards, for read_checkpoint().
  };

  std::function<Taken()> take;
  std::function<void(const Value&)> restore;
  /// In place of `restore`, if each rank's state was kept and the number of ranks has changed.
  std::function<void(const std::vector<Value>&)> restore_from_all;
  /// Precedes either if there were shards. `own` has this rank's `local` tensors, where those were
  /// saved, and `source` has the others until the state is restored.
  std::function<void(const StateSource& source, const Value& own)> open_shards;
  /// Optional, and cheaper than `take`: copies what changes outside the optimizer's step, and
  /// returns the function that brings that back.
  std::function<std::function<void()>()> keep;
  bool per_rank = false;  ///< Each rank's state is kept in any case.
  bool optional = false;  ///< A checkpoint may lack it.
};

}  // namespace detail

/// The exit code of a job that saved and stopped with fewer ranks than --min-ranks: EX_UNAVAILABLE.
inline constexpr int kTooFewRanksExitCode = 69;

struct CheckpointOptions {
  std::filesystem::path directory;
  int keep = 3;  ///< The latest ones. The best one is kept too.
  /// Whether commit() copies the weights and the optimizers' state, so that any loop can be taken
  /// back exactly. Unset: once the loop has shown that it needs this, by several updates for a
  /// commit, or by a collective or an addition to metrics between an update and its commit.
  std::optional<bool> commit_copies = {};
};

/// Saves a job as it runs, and resumes it on any number of ranks.
///
/// All ranks track the same things under the same names, and these must outlive the last save() or
/// resume(). They are restored in the order in which they were tracked. The default random
/// generators are always saved.
class Checkpoints {
 public:
  /// Collective. Makes the directory, checks that all ranks share it, and locks it against other
  /// jobs. If it is later deleted or replaced, the calls that use it throw.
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
  /// State of your own. Its tensors come back on the CPU. `restore` may throw to refuse the
  /// checkpoint. If it turns out to differ between ranks, it is saved as track_per_rank() does.
  void track(const std::string& name, std::function<Value()> save,
             std::function<void(const Value&)> restore);
  /// State that each rank has its own of, and gets back. On another number of ranks `regroup` makes
  /// a rank's state from all the saved ones; without it resume() throws.
  void track_per_rank(const std::string& name, std::function<Value()> save,
                      std::function<void(const Value&)> restore,
                      std::function<Value(const std::vector<Value>&)> regroup = {});
  /// State with an entry along `dim` for each sample of this rank's share, such as an LSTM's. It is
  /// split anew as the sampler splits a batch. A rank with no share may leave it undefined.
  void track_per_sample(const std::string& name, at::Tensor& state, std::int64_t dim);

  /// Collective. Restores the latest sound checkpoint and returns its step, or nothing if there are
  /// no checkpoints. Warns about each damaged one, and throws if all are.
  std::optional<std::int64_t> resume(const Call& call = {});

  /// Collective; call it between steps. Copies the state and writes it in the background, after the
  /// save before has ended. `step` names the checkpoint. The lowest `score` is the best.
  /// Saving a step again replaces it, and keeps its score unless there is a new one. If any state
  /// cannot be saved, all ranks throw and nothing is written.
  ///
  /// A write that fails draws a warning, and is tried again until the next save, which it does not
  /// hinder. The third in a row is waited for.
  void save(std::int64_t step, std::optional<double> score = std::nullopt, const Call& call = {});

  /// Collective. Returns once the last save is on disk. Throws on all ranks if it goes on failing
  /// for a few seconds, or takes longer than the group's timeout.
  void wait(const Call& call = {});

  /// Collective. Deletes the checkpoints in the directory, and nothing else.
  void clear(const Call& call = {});

  /// Collective. Calls `loop`, and returns its result. With --min-ranks it brings the tracked state
  /// back to the last commit() whenever a rank is lost or joins, and calls `loop` again, which must
  /// go on from that state as after resume(). With too few ranks it saves, and returns
  /// kTooFewRanksExitCode.
  int run(const std::function<int()>& loop, const Call& call = {});

  /// Collective; the last call of each iteration within run(). `step` is what save() would be
  /// given. It writes nothing, and without --min-ranks it does nothing at all.
  void commit(std::int64_t step, const Call& call = {});

  /// The folder of the checkpoint with the lowest score, among those on disk.
  std::optional<std::filesystem::path> best() const;

 protected:
  /// What the destructor does, for bindings to languages that may never run it.
  void finish_writing();
  void track_value(const std::string& name, detail::TrackedValue tracked);

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// The tensors that were tracked as `name` in the checkpoint `folder`: for a replica, its state
/// dict. A sharded tensor comes whole.
NamedTensors read_checkpoint(const std::filesystem::path& folder, const std::string& name);

}  // namespace allstep
