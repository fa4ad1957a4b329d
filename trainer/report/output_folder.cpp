#include "trainer/report/output_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "trainer/report/job_inputs.h"

namespace allstep::trainer {
namespace {

namespace fs = std::filesystem;

/// The workers of a job that was just killed take a moment to let go.
constexpr std::chrono::seconds kLockPatience{2};

/// The folders that a job resumes from, and deletes.
std::vector<Path> checkpoint_folders(const OutputPaths& paths) {
  std::vector<Path> folders;
  if (!is_folder(paths.checkpoints)) return folders;
  for (const auto& entry : list_folder(paths.checkpoints)) {
    if (entry.path().filename().native().starts_with("step-")) folders.push_back(entry.path());
  }
  return folders;
}

void refuse_inputs_among(const std::vector<Path>& outputs, const OutputPaths& paths,
                         const Config& config, const Arguments& arguments) {
  for (JobInput input : inputs_of(config, arguments)) {
    if (input.name == "model.init" && is_present(input.path / paths.model.filename()))
      input.path /= paths.model.filename();
    for (const Path& output : outputs) {
      if (!lies_in_folder(input.path, output)) continue;
      // Of a linked checkpoint the job only moves the link, which harms no other way to the target.
      if (is_folder(output) && fs::is_symlink(output) &&
          !input.path.native().starts_with(output.native())) {
        continue;
      }
      refuse(config.document.origin(input.name), ": ", input.name, " is ",
             is_folder(output) ? "a checkpoint" : "the file", " that this job would replace, ",
             short_path(output), "; use a copy of it, or choose another output.dir");
    }
  }
}

File claim(const Config& config, const Arguments& arguments) {
  const OutputPaths paths{config.output.dir};
  std::vector<Path> files{paths.model, paths.signature, paths.trained_job, paths.metrics,
                          paths.exported};
  if (!config.output.callback.empty()) files.push_back(paths.callback_journal);
  refuse_inputs_among(paths.exported_files(), paths, config, arguments);
  if (arguments.trace) files.push_back(paths.trace);
  const std::vector<Path> checkpoints = checkpoint_folders(paths);
  refuse_inputs_among(files, paths, config, arguments);
  refuse_inputs_among(checkpoints, paths, config, arguments);
  for (const Path& file : files) {
    if (is_present(file) && !is_present(paths.lock) && checkpoints.empty()) {
      refuse(config.document.origin("output.dir"), ": ", short_path(file),
             " is not from an allstep job; move it, or choose another output.dir");
    }
  }
  make_folder(paths.folder);
  File lock = open_to_append(paths.lock);
  if (!lock.lock(kLockPatience)) {
    refuse("another job is running in ", short_path(paths.folder),
           "; stop it, or choose another output.dir");
  }
  return lock;
}

/// The length of the whole lines among a file's first `size` bytes.
std::int64_t whole_lines(const File& file, std::int64_t size) {
  while (size > 0) {
    const std::int64_t start = std::max<std::int64_t>(size - 4096, 0);
    const std::size_t last = file.read(start, size - start).rfind('\n');
    if (last != std::string::npos) return start + last + 1;
    size = start;
  }
  return 0;
}

void remove_file(const Path& file) {
  std::error_code error;
  fs::remove(file, error);
  if (error) refuse("cannot delete ", short_path(file), ": ", error.message());
}

}  // namespace

std::vector<Path> OutputPaths::exported_files() const {
  std::vector<Path> files;
  for (const Path name : detail::split(detail::try_read_file(exported).value_or(""), "\n")) {
    if (name.is_relative() && std::ranges::count(name, "..") == 0) files.push_back(folder / name);
  }
  return files;
}

OutputFolder::OutputFolder(const Config& config, const Arguments& arguments)
    : OutputFolder(config, claim(config, arguments)) {}

OutputFolder::OutputFolder(const Config& config, File lock)
    : paths_{config.output.dir}, tensorboard_(config.output.tensorboard), lock_(std::move(lock)) {}

OutputFolder OutputFolder::take_over(const Config& config) {
  const OutputPaths paths{config.output.dir};
  OutputFolder folder(config, open_to_append(paths.lock));
  folder.has_lock_ = folder.lock_.lock({});
  if (!folder.has_lock_ && is_present(paths.metrics)) {
    const File log = open_to_read(paths.metrics);
    write_file(paths.metrics, log.read(0, log.size()));
  }
  return folder;
}

void OutputFolder::clear() {
  for (const Path& file : paths_.exported_files()) remove_file(file);
  for (const Path* file : {&paths_.model, &paths_.signature, &paths_.trained_job, &paths_.exported,
                           &paths_.metrics, &paths_.callback_journal})
    remove_file(*file);
  lock_.truncate(0);
  // A linked folder may hold other jobs' events. TensorBoard drops this job's at its new start.
  if (!is_folder(paths_.tensorboard) || fs::is_symlink(paths_.tensorboard)) return;
  for (const auto& entry : list_folder(paths_.tensorboard)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("events.out.tfevents.") && name.ends_with(EventFile::kSuffix))
      remove_file(entry.path());
  }
}

void OutputFolder::note(const std::vector<std::string>& launches) {
  for (const std::string& launch : launches) lock_.write(launch + "\n");
  lock_.sync();
}

bool OutputFolder::has_seen(const OutputPaths& paths, const std::vector<std::string>& launches) {
  const std::string seen = detail::try_read_file(paths.lock, 1 << 24).value_or("");
  return std::ranges::any_of(launches, [&](const std::string& launch) {
    return seen.find(launch + "\n") != std::string::npos;
  });
}

void OutputFolder::check_still_ours() const {
  struct stat held{};
  struct stat named{};
  if (::fstat(lock_.descriptor(), &held) != 0 || ::stat(paths_.lock.c_str(), &named) != 0 ||
      held.st_dev != named.st_dev || held.st_ino != named.st_ino) {
    refuse(short_path(paths_.folder),
           " was deleted, moved or replaced while the job ran, so it stops and writes no more");
  }
  for (const Path* folder : {&paths_.folder, &paths_.checkpoints}) {
    if (::access(folder->c_str(), W_OK) == 0) continue;
    const std::string cause = std::generic_category().message(errno);
    refuse("cannot write to ", short_path(*folder), " any more: ", cause,
           ".\nMend that, and the same command goes on from the last checkpoint.");
  }
}

void OutputFolder::open_logs(std::int64_t done, std::int64_t metrics_bytes) {
  metrics_ = open_to_append(paths_.metrics);
  cut_metrics(metrics_bytes);
  if (tensorboard_) events_.emplace(paths_.tensorboard, done);
}

void OutputFolder::cut_metrics(std::int64_t metrics_bytes) {
  while (!unwritten_.empty() && this->metrics_bytes() > metrics_bytes) unwritten_.pop_back();
  metrics_->truncate(whole_lines(*metrics_, std::min(metrics_bytes, metrics_->size())));
}

std::int64_t OutputFolder::metrics_bytes() const {
  std::int64_t bytes = metrics_->size();
  for (const Record& record : unwritten_) bytes += std::ssize(record.to_json()) + 1;
  return bytes;
}

std::optional<std::string> OutputFolder::log(const Record& record) {
  check_still_ours();
  has_lock_ = has_lock_ || lock_.lock({});
  const bool was_failing = !unwritten_.empty();
  unwritten_.push_back(record);
  try {
    flush();
  } catch (const InputError& error) {
    if (!was_failing) return concat(error.what(), "; the job goes on, and tries again");
  }
  return std::nullopt;
}

void OutputFolder::flush() {
  for (; !unwritten_.empty(); unwritten_.pop_front()) {
    const Record& record = unwritten_.front();
    const std::int64_t before = metrics_->size();
    try {
      metrics_->write(record.to_json() + "\n");
      if (events_) events_->write(record);
    } catch (const InputError&) {
      metrics_->truncate(before);  // A full disk may have taken a part of the line.
      throw;
    }
  }
}

}  // namespace allstep::trainer
