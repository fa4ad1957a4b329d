#include "runtime/comm/answers.h"

#include <ATen/ops/empty.h>

#include <chrono>
#include <filesystem>
#include <thread>
#include <utility>

#include "common/checksum.h"
#include "common/text.h"
#include "common/wire.h"
#include "runtime/comm/comm.h"

namespace allstep::detail {
namespace {

constexpr const char* kAnswersName = "answers";
/// The launcher keeps the answers in memory. Beyond this they are known by their checksums.
constexpr std::size_t kMostAnswerBytes = std::size_t{64} << 20;
/// A program that never reaches run() must not record without end.
constexpr std::size_t kMostRecordedBytes = kMostAnswerBytes + (std::size_t{8} << 20);
constexpr const char* kSkipRemedy =
    " Track the result, and leave the call out where the group is joining.";

}  // namespace

Answers& Answers::of(Comm& group) { return group.attachments.get<Answers>(group); }

Answers::Caller::Caller(Comm& group, Kind kind) {
  if (!group.is_elastic()) return;
  answers_ = &of(group);
  outer_ = std::exchange(answers_->caller_, kind);
}

Answers::Caller::~Caller() {
  if (answers_ != nullptr) answers_->caller_ = outer_;
}

Answers::Question::Question(Comm& group, const char* operation, const Call& call) {
  if (!group.is_elastic() || call.in_model) return;
  Answers& answers = of(group);
  if (!answers.is_open() || answers.caller_ != Caller::Program) return;
  answers_ = &answers;
  // Hosts may have the program in different folders.
  name_ = concat(operation, call.label.empty() ? "" : concat(" \"", call.label, '"'), " at ",
                 std::filesystem::path(call.file).filename().string(), ':', call.line);
  parts_.emplace(group, Caller::Library);
}

int Answers::Question::root(int of_job) const {
  return is_recorded() && answers_->group_.is_joining() ? 0 : of_job;
}

std::optional<std::string> Answers::Question::settle(std::string own) const {
  if (answers_->group_.is_joining()) return answers_->replay(name_, own);
  answers_->record(name_, std::move(own));
  return std::nullopt;
}

std::optional<at::Tensor> Answers::Question::settle_tensor(const at::Tensor& result,
                                                           bool stacked) const {
  if (!is_recorded()) return std::nullopt;
  const at::Tensor own = result.detach().resolve_conj().resolve_neg().cpu().contiguous();
  const std::string form = concat(own.scalar_type(), own.sizes().slice(stacked ? 1 : 0));
  const std::string_view elements(static_cast<const char*>(own.const_data_ptr()), own.nbytes());
  const std::optional<std::string> jobs =
      settle(wire::pack(form, stacked ? own.size(0) : 0, elements));
  if (!jobs) return std::nullopt;

  wire::Reader reader(*jobs);
  if (const std::string jobs_form = reader.text(); jobs_form != form) {
    answers_->group_.membership().turn_away(
        concat("\n  its ", name_, " is of a ", form, ", and the job's of a ", jobs_form));
  }
  std::vector<std::int64_t> sizes = own.sizes().vec();
  const auto ranks = reader.number<std::int64_t>();
  if (stacked) sizes[0] = ranks;
  at::Tensor answer = at::empty(sizes, own.options());
  reader.view().copy(static_cast<char*>(answer.data_ptr()), answer.nbytes());
  return answer.to(result.device());
}

void Answers::Question::settle_in_place(const at::Tensor& result, bool is_sum) const {
  const std::optional<at::Tensor> jobs = settle_tensor(result, /*stacked=*/false);
  if (!jobs) return;
  // A rank that takes its share by the group's size has the whole sum alone, but for rounding.
  if (is_sum && answers_->other_sum_.empty() &&
      !result.cpu().to(at::kDouble).allclose(jobs->cpu().to(at::kDouble), /*rtol=*/1e-4)) {
    answers_->other_sum_ = name_;
  }
  result.detach().copy_(*jobs);
}

at::Tensor Answers::Question::settle_stacked(const at::Tensor& result) const {
  return settle_tensor(result, /*stacked=*/true).value_or(result);
}

bool Answers::is_open() const {
  return !is_closed_ && !(group_.is_joining() && group_.connection.generation > 0);
}

void Answers::record(const std::string& question, std::string bytes) {
  if (recorded_.size() > kMostRecordedBytes) return;
  Answer answer{question, checksum(bytes), {}};
  if (recorded_.size() + bytes.size() <= kMostAnswerBytes) answer.bytes = std::move(bytes);
  wire::append(recorded_, answer);
}

std::optional<std::string> Answers::replay(const std::string& question, const std::string& own) {
  fetch();
  const auto found = to_replay_.value().find(question);
  if (found == to_replay_.value().end()) return std::nullopt;  // Only a joiner makes this call.
  if (found->second.empty()) {
    group_.membership().turn_away(
        concat("\n  it calls ", question, " more often than the job did"));
  }
  Answer answer = std::move(found->second.front());
  found->second.pop_front();
  if (answer.bytes.empty() && answer.checksum != checksum(own)) {
    group_.membership().turn_away(
        concat("\n  its ", question, " has another result, and the job's was too large to keep.",
               kSkipRemedy));
  }
  if (answer.bytes.empty() || answer.bytes == own) return std::nullopt;
  return std::move(answer.bytes);
}

void Answers::publish() { group_.membership().publish(kAnswersName, recorded_); }

// The wait has no deadline of its own: the launcher ends a joiner when the job ends.
void Answers::fetch() {
  while (!to_replay_) {
    const std::optional<std::string> bytes = group_.membership().published(kAnswersName);
    if (!bytes) {
      group_.host().check_interrupt();
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      continue;
    }
    auto& by_question = to_replay_.emplace();
    for (wire::Reader reader(*bytes); reader.more();) {
      auto answer = reader.record<Answer>();
      by_question[answer.question].push_back(std::move(answer));
    }
  }
}

void Answers::await_job() {
  fetch();
  if (other_sum_.empty() || !size_was_read) return;
  group_.membership().turn_away(
      concat("\n  its ", other_sum_,
             " has another sum than the job's, and dividing that by the size of its own group, "
             "which is 1, would not give the job's mean.",
             kSkipRemedy));
}

void Answers::close() {
  is_closed_ = true;
  std::string().swap(recorded_);
  to_replay_.reset();
}

}  // namespace allstep::detail
