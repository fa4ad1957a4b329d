#include "runtime/checkpoint/writer.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <condition_variable>
#include <fstream>
#include <functional>
#include <mutex>

#include "collectives/diagnosis.h"
#include "common/deadline.h"
#include "common/text.h"

namespace allstep::detail {
namespace {

namespace fs = std::filesystem;

constexpr Seconds kFirstRetryPause{0.2};
constexpr Seconds kLongestRetryPause{30};
constexpr Seconds kBetweenLooks{0.02};

fs::path receipt_of(const fs::path& partial, int rank) {
  return partial / concat("rank-", rank, ".receipt");
}

/// A failure that another try cannot mend.
class Hopeless : public Error {
 public:
  using Error::Error;
};

}  // namespace

/// The write of a rank's file, or the commit.
struct Writer::Stage {
  enum class Urgency : std::uint8_t { None, Awaited, LastTry };

  Urgency urgency = Urgency::None;
  std::optional<std::string> outcome;  ///< Set at its end: why the stage failed, or "".
};

class Writer::Task {
 public:
  explicit Task(Job job) : job(std::move(job)) {}

  void run() {
    std::string problem = persist(writing, [this] { write_file(); });
    end(writing, problem);
    if (job.rank == 0 && problem.empty()) {
      problem = persist(committing, [this] { commit(); });
      if (problem.empty()) prune();
    }
    end(committing, problem);
  }

  Job job;
  std::atomic<bool> receipts_overdue = false;
  std::atomic<bool> left_behind = false;

  std::mutex mutex;
  std::condition_variable changed;
  Stage writing;
  Stage committing;

 private:
  using Urgency = Stage::Urgency;

  void end(Stage& stage, const std::string& problem) {
    const std::lock_guard lock(mutex);
    stage.outcome = problem;
    changed.notify_all();
  }

  Urgency urgency_of(const Stage& stage) {
    const std::lock_guard lock(mutex);
    return stage.urgency;
  }

  std::string persist(const Stage& stage, const std::function<void()>& action) {
    const std::string name = concat("the checkpoint of step ", job.manifest.step);
    bool warned = false;
    for (Seconds pause = kFirstRetryPause;; pause = std::min(2 * pause, kLongestRetryPause)) {
      const Urgency urgency = urgency_of(stage);
      try {
        require_wanted();
        action();
        if (warned) warn(concat("rank ", job.rank, " has now written its part of ", name));
        return "";
      } catch (const Hopeless& error) {
        if (urgency_of(stage) == Urgency::None) warn(concat(name, " is lost: ", error.what()));
        return error.what();
      } catch (const std::exception& error) {
        // The first try is never the last, even if this thread was slow to make it.
        if (warned && urgency == Urgency::LastTry) return error.what();
        if (!std::exchange(warned, true)) {
          warn(concat(name, " is not saved yet, and will be tried again: ", error.what()));
        }
      }
      std::unique_lock lock(mutex);
      changed.wait_for(lock, urgency == Urgency::None ? pause : kFirstRetryPause,
                       [&] { return stage.urgency != urgency; });
    }
  }

  void require_wanted() const {
    if (left_behind) throw Hopeless("it took too long");
    if (const auto problem = job.directory->loss()) throw Hopeless(*problem);
  }

  /// Has the page cache give up this rank's file of the checkpoint before, whose memory then serves
  /// for the new one. Otherwise each checkpoint that is kept would push data out of the cache.
  void uncache_previous() const {
    const std::vector<std::int64_t> steps = job.directory->steps();
    if (steps.empty()) return;
    const fs::path path = job.directory->folder(steps[0]) / rank_file_name(job.rank);
    const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (file) ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  void write_file() const {
    std::error_code error;
    fs::create_directory(job.partial, error);
    if (error) throw Error(concat("cannot make ", job.partial.string(), ": ", error.message()));
    const fs::path path = job.partial / rank_file_name(job.rank);
    // Between tries, half a file would keep the disk full for everything else.
    auto discard = c10::make_scope_exit([&] { fs::remove(path, error); });
    uncache_previous();
    OutputFile file(path);
    write_tensors(file, job.tensors);
    file.sync();

    const fs::path receipt = receipt_of(job.partial, job.rank);
    const fs::path unfinished = receipt.string() + ".partial";
    OutputFile(unfinished).write(concat(file.bytes(), ' ', file.crc32(), '\n'));
    rename_path(unfinished, receipt);
    discard.release();
  }

  void require_own_file() const {
    require_wanted();
    if (fs::exists(job.partial / rank_file_name(0))) return;
    throw Hopeless(concat(job.partial.string(), " was deleted"));
  }

  void collect_receipts() {
    std::vector<Manifest::File>& files = job.manifest.files;
    for (const Stopwatch stopwatch; std::ssize(files) < job.ranks;) {
      const auto rank = static_cast<int>(files.size());
      const bool overdue = receipts_overdue;
      std::ifstream receipt(receipt_of(job.partial, rank));
      if (Manifest::File file; receipt >> file.bytes >> file.crc32) {
        files.push_back(file);
        continue;
      }
      require_own_file();
      if (overdue) {
        throw Hopeless(
            concat("the part of rank ", rank, " did not appear in ", job.partial.string()));
      }
      stopwatch.pause(Seconds(5e-3));
    }
  }

  void commit() {
    collect_receipts();
    Manifest& manifest = job.manifest;
    if (!manifest.score) manifest.score = job.directory->score(manifest.step);
    require_own_file();
    for (int rank = 0; rank < job.ranks; ++rank) fs::remove(receipt_of(job.partial, rank));
    {
      OutputFile file(job.partial / kManifestName);
      file.write(render_manifest(manifest));
      file.sync();
    }
    require_wanted();
    try {
      job.directory->commit(job.partial, manifest.step);
    } catch (const Error& error) {
      if (fs::exists(job.partial)) throw;
      throw Hopeless(error.what());
    }
  }

  void prune() const {
    try {
      require_wanted();
      job.directory->prune(job.keep);
    } catch (const std::exception& error) {
      warn(concat("old checkpoints were not deleted: ", error.what()));
    }
  }
};

Writer::Writer(Job job)
    : task_(std::make_shared<Task>(std::move(job))), thread_([task = task_] { task->run(); }) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Writer::~Writer() {
  wait_for_commit(Seconds(0), Seconds(0));
  is_stuck() ? thread_.detach() : thread_.join();
}

void Writer::abandon(std::unique_ptr<Writer> writer) {
  [[maybe_unused]] const Writer* const never_freed = writer.release();
}

bool Writer::has_ended() const {
  const std::lock_guard lock(task_->mutex);
  return task_->committing.outcome.has_value();
}

std::string Writer::wait_for_file(Seconds patience) {
  return wait_for(task_->writing, patience, Seconds::max());
}

std::string Writer::wait_for_commit(Seconds patience, Seconds for_receipts) {
  wait_for_file(patience);
  return wait_for(task_->committing, patience, for_receipts);
}

std::string Writer::wait_for(Stage& stage, Seconds patience, Seconds for_receipts) {
  const Job& job = task_->job;
  const auto report = [&](Seconds waited) {
    return concat("rank ", job.rank, " has waited ", std::round(waited.count() * 10) / 10,
                  " s for the file system to write ", job.partial.string());
  };
  Deadline deadline(job.timeout);
  Deadline for_tries(patience);
  Deadline for_peers(for_receipts);
  std::unique_lock lock(task_->mutex);
  while (!stage.outcome && !is_stuck()) {
    stage.urgency = for_tries.has_passed() ? Stage::Urgency::LastTry : Stage::Urgency::Awaited;
    if (for_peers.has_passed()) task_->receipts_overdue = true;
    task_->changed.notify_all();
    task_->changed.wait_for(lock, kBetweenLooks, [&] { return stage.outcome.has_value(); });
    if (stage.outcome) break;
    try {
      deadline.check([&](Seconds waited) { warn(report(waited)); },
                     [&](Seconds waited) { throw Error(report(waited)); });
    } catch (const Error& error) {
      timeout_message_ =
          concat("timeout: ", error.what(), "; if that is no fault, raise ALLSTEP_TIMEOUT");
      task_->left_behind = true;
    }
  }
  return is_stuck() ? timeout_message_ : *stage.outcome;
}

}  // namespace allstep::detail
