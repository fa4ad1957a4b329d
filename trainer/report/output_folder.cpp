#include "trainer/report/output_folder.h"

#include <algorithm>
#include <utility>

namespace allstep::trainer {
namespace {

namespace fs = std::filesystem;

/// The workers of a job that was just killed take a moment to let go.
constexpr std::chrono::seconds kLockPatience{2};

File claim(const Config& config, const OutputPaths& paths) {
  std::error_code error;
  if (fs::equivalent(config.model.init, paths.model, error)) {
    refuse(config.document.origin("model.init"),
           ": model.init is the file that this job would replace; ", "choose another output.dir");
  }
  for (const Path* file : {&paths.model, &paths.signature, &paths.metrics}) {
    if (is_present(*file) && !is_present(paths.lock) && !is_present(paths.checkpoints)) {
      refuse(config.document.origin("output.dir"), ": ", short_path(*file),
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

OutputFolder::OutputFolder(const Config& config)
    : OutputFolder(config, claim(config, {config.output.dir})) {}

OutputFolder::OutputFolder(const Config& config, File lock)
    : paths_{config.output.dir}, tensorboard_(config.output.tensorboard), lock_(std::move(lock)) {}

OutputFolder OutputFolder::take_over(const Config& config) {
  const OutputPaths paths{config.output.dir};
  OutputFolder folder(config, open_to_append(paths.lock));
  folder.has_lock_ = folder.lock_.lock({});
  if (!folder.has_lock_ && is_present(paths.metrics)) {
    write_file(paths.metrics, read_file(paths.metrics, INT64_MAX));
  }
  return folder;
}

void OutputFolder::clear() const {
  for (const Path* file : {&paths_.model, &paths_.signature, &paths_.metrics}) remove_file(*file);
  if (!is_folder(paths_.tensorboard)) return;
  for (const auto& entry : list_folder(paths_.tensorboard)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("events.out.tfevents.") && name.ends_with(EventFile::kSuffix))
      remove_file(entry.path());
  }
}

void OutputFolder::open_logs(std::int64_t done, std::int64_t metrics_bytes) {
  metrics_ = open_to_append(paths_.metrics);
  cut_metrics(metrics_bytes);
  if (tensorboard_) events_.emplace(paths_.tensorboard, done);
}

void OutputFolder::cut_metrics(std::int64_t metrics_bytes) {
  metrics_->truncate(whole_lines(*metrics_, std::min(metrics_bytes, metrics_->size())));
}

void OutputFolder::log(const Record& record) {
  has_lock_ = has_lock_ || lock_.lock({});
  const std::int64_t before = metrics_->size();
  try {
    metrics_->write(record.to_json() + "\n");
  } catch (const InputError&) {
    metrics_->truncate(before);  // A full disk may have taken a part of the line.
    throw;
  }
  if (events_) events_->write(record);
}

}  // namespace allstep::trainer
