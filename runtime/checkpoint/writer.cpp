#include "runtime/checkpoint/writer.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "common/text.h"

namespace allstep::detail {
namespace {

namespace fs = std::filesystem;

double now() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

fs::path receipt_of(const fs::path& partial, int rank) {
  return partial / concat("rank-", rank, ".receipt");
}

template <typename Action>
std::string outcome_of(const Action& action) {
  try {
    action();
    return "";
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace

Writer::Writer(Job job)
    : job_(std::move(job)), deadline_(INFINITY), thread_([this] {
        commit_outcome_ = outcome_of([&] { write_file(); });
        file_written_.set_value(commit_outcome_);
        if (job_.rank == 0 && commit_outcome_.empty())
          commit_outcome_ = outcome_of([&] { commit(); });
      }) {}

Writer::~Writer() { wait_for_commit(Seconds(0)); }

std::string Writer::wait_for_file() { return file_outcome_.get(); }

std::string Writer::wait_for_commit(Seconds patience) {
  wait_for_file();
  deadline_ = now() + patience.count();
  if (thread_.joinable()) thread_.join();
  return commit_outcome_;
}

void Writer::write_file() const {
  std::error_code error;
  fs::create_directory(job_.partial, error);
  if (error) throw Error(concat("cannot make ", job_.partial.string(), ": ", error.message()));
  OutputFile file(job_.partial / rank_file_name(job_.rank));
  write_tensors(file, job_.snapshot.file());
  file.sync();

  const fs::path receipt = receipt_of(job_.partial, job_.rank);
  const fs::path unfinished = receipt.string() + ".partial";
  OutputFile(unfinished).write(concat(file.bytes(), ' ', file.crc32(), '\n'));
  rename_path(unfinished, receipt);
}

std::vector<Manifest::File> Writer::collect_receipts() const {
  std::vector<Manifest::File> files(job_.ranks);
  std::chrono::microseconds pause{100};
  for (int rank = 0; rank < job_.ranks;) {
    const bool overdue = now() > deadline_;
    std::ifstream receipt(receipt_of(job_.partial, rank));
    if (receipt >> files[rank].bytes >> files[rank].crc32) {
      ++rank;
    } else if (overdue) {
      throw Error(concat("the part of rank ", rank, " did not appear in ", job_.partial.string()));
    } else {
      std::this_thread::sleep_for(pause);
      pause = std::min(pause * 2, std::chrono::microseconds(5000));
    }
  }
  return files;
}

void Writer::commit() const {
  Manifest manifest{job_.step, job_.score, collect_receipts()};
  if (!manifest.score) manifest.score = job_.directory.score(job_.step);
  manifest.values = job_.snapshot.values();
  for (int rank = 0; rank < job_.ranks; ++rank) fs::remove(receipt_of(job_.partial, rank));
  {
    OutputFile file(job_.partial / kManifestName);
    file.write(render_manifest(manifest));
    file.sync();
  }
  job_.directory.commit(job_.partial, job_.step);
  job_.directory.prune(job_.keep);
}

}  // namespace allstep::detail
