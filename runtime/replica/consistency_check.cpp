#include "runtime/replica/consistency_check.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <bit>

#include "common/hash.h"
#include "common/text.h"
#include "runtime/comm/comm.h"
#include "runtime/objects/difference.h"

namespace allstep::detail {
namespace {

constexpr int kWholeSteps = 3;
/// Every byte has its turn within this many steps, which leaves a few for the verdict.
constexpr int kRound = 88;
/// A smaller part costs no less.
constexpr std::int64_t kSmallestSample = std::int64_t{16} << 10;
/// On a device a sample costs its launches, so there are fewer and larger ones.
constexpr int kDevicePeriod = 8;
constexpr int kDeviceDelay = 2;

double epsilon_of(at::ScalarType type) {
  if (type == at::kDouble) return 0x1p-52;
  return type == at::kFloat ? 0x1p-23 : type == at::kHalf ? 0x1p-10 : 0x1p-7;
}

}  // namespace

ConsistencyCheck::ConsistencyCheck(const Group& group, const TrackedModel& model,
                                   const BucketOrder& order, bool enabled)
    : group_(group),
      model_(model),
      parameters_(model.parameters()),
      order_(order),
      sparse_(parameters_, order),
      wanted_(enabled),
      enabled_(enabled && group.size() > 1) {
  start_over();
  forget_writes();
}

void ConsistencyCheck::on_reconfigure() {
  enabled_ = wanted_ && group_.size() > 1;
  steps_ = 0;
  samples_.clear();
  suspected_for_.reset();
  before_local_pass_.reset();
  local_pass_ = step_had_local_pass_ = false;
  start_over();
  forget_writes();
}

void ConsistencyCheck::start_over() {
  whole_until_ = steps_ + kWholeSteps;
  steps_with_this_model_ = 0;
  sparse_.start_over();
}

std::vector<at::Tensor> ConsistencyCheck::bucketed_weights() const {
  std::vector<at::Tensor> weights = parameters_.tensors();
  for (const int index : order_.layout()->left_out()) weights[index] = at::empty({0});
  return weights;
}

ConsistencyCheck::Writes ConsistencyCheck::look_for_writes() {
  Writes writes;
  if (!enabled_) return writes;
  seen_.resize(parameters_.count());
  for (int index = 0; index < parameters_.count(); ++index) {
    const at::Tensor& tensor = parameters_.tensor(index);
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    Seen now{counter.enabled() ? counter.current_version() : 0, tensor.const_data_ptr()};
    Seen& before = seen_[index];
    now.last_change = 2 * (now.version - before.version) + (now.address != before.address ? 1 : 0);
    written_after_backward_ = written_after_backward_ || now.last_change != 0;
    if (now.last_change != 0 && !order_.layout()->leaves_out(index)) {
      writes.any = true;
      writes.unusual = writes.unusual || now.last_change != before.last_change;
    }
    before = now;
  }
  written_ = written_ || writes.any;
  return writes;
}

void ConsistencyCheck::forget_writes() {
  const std::vector<Seen> before = seen_;
  look_for_writes();
  for (std::size_t index = 0; index < before.size(); ++index) {
    seen_[index].last_change = before[index].last_change;
  }
  written_ = written_after_backward_ = false;
}

void ConsistencyCheck::sample(bool whole, bool whole_sparse) {
  if (!enabled_) return;
  const int period = group_.device().is_cpu() ? 1 : kDevicePeriod;
  const bool is_due = steps_ % period == 0;
  if (steps_ < whole_until_) whole = whole_sparse = true;
  std::vector<Fingerprints> sample;
  if (whole || is_due) {
    const std::vector<at::Tensor> weights = bucketed_weights();
    std::int64_t bytes = 0;
    for (const at::Tensor& tensor : weights) bytes += static_cast<std::int64_t>(tensor.nbytes());
    const auto parts = std::clamp<std::int64_t>(bytes / kSmallestSample, 1, kRound / period);
    window_ = whole ? Window() : Window{steps_ / period, parts};
    sample.emplace_back(weights, window_);
  }
  if (whole_sparse || is_due) sparse_.sample_tables(whole_sparse, steps_ / period, period, sample);
  sparse_.sample_rows(sample);
  if (sample.empty()) return;
  samples_.emplace_back(steps_ + (group_.device().is_cpu() ? 0 : kDeviceDelay), std::move(sample));
}

std::optional<std::uint64_t> ConsistencyCheck::take_digest() {
  if (samples_.empty() || samples_.front().first > steps_) return std::nullopt;
  std::uint64_t digest = 0;
  for (Fingerprints& part : samples_.front().second) digest = mix(digest, part.of_all());
  samples_.pop_front();
  return digest;
}

std::optional<std::uint64_t> ConsistencyCheck::digest_now() const {
  if (!enabled_ || !group_.device().is_cpu()) return std::nullopt;
  return Fingerprints(bucketed_weights(), window_).of_all();
}

void ConsistencyCheck::notice_local_pass() {
  if (std::exchange(local_pass_, true) || !suspected_for_) return;
  before_local_pass_.emplace(parameters_.tensors());
}

bool ConsistencyCheck::is_thorough() const {
  constexpr int kPeriod = 97;  // A prime, so that it falls in step with nothing that the user does.
  return enabled_ &&
         (steps_with_this_model_ < kWholeSteps || steps_with_this_model_ % kPeriod == 0);
}

void ConsistencyCheck::observe_leaves(const std::vector<SeededLoss>& losses) {
  if (is_thorough()) external_.note(leaves_under(losses), parameters_);
}

void ConsistencyCheck::close_step() {
  ++steps_with_this_model_;
  ++steps_;
  if (suspected_for_) ++*suspected_for_;
  step_had_local_pass_ = std::exchange(local_pass_, false);
  written_after_backward_ = false;
  before_local_pass_.reset();
}

std::vector<std::uint64_t> ConsistencyCheck::fingerprints_for(Moment moment) {
  if (moment == Moment::NextStep && before_local_pass_) return before_local_pass_->each();
  return Fingerprints(moment == Moment::ShardedUpdate ? bucketed_weights() : parameters_.tensors())
      .each();
}

void ConsistencyCheck::verify(Moment moment, const Call& call) {
  if (!enabled_) return;
  const at::NoGradGuard no_grad;
  const bool updates = moment == Moment::Update || moment == Moment::ShardedUpdate;
  if (updates) look_for_writes();
  const std::vector<std::uint64_t> mine = fingerprints_for(moment);
  group_.state().throw_if_failed();
  std::vector<std::int64_t> extremes;
  for (const std::uint64_t hash : mine) {
    extremes.insert(extremes.end(),
                    {std::bit_cast<std::int64_t>(hash), std::bit_cast<std::int64_t>(~hash)});
  }
  const bool moved_back = step_had_local_pass_ || (updates && written_after_backward_);
  extremes.push_back(moved_back && moment != Moment::NextStep ? 1 : 0);
  extremes = group_.state().reduce(std::move(extremes), ReduceOp::Max, call.as("compare replicas"));
  std::vector<int> differing;
  for (int index = 0; index < std::ssize(mine); ++index) {
    if (extremes[2 * index] != ~extremes[2 * index + 1]) differing.push_back(index);
  }
  if (!differing.empty() && !(extremes.back() != 0 && heal(differing, call))) {
    refuse(differing, mine[differing[0]], call);
  }
  suspected_for_.reset();
}

bool ConsistencyCheck::heal(const std::vector<int>& differing, const Call& call) const {
  // What was added to a small weight, and has left its rounding there, may have been this large.
  constexpr double kLargestNudge = 0.1;
  std::vector<at::Tensor> firsts;
  bool far = false;
  for (const int index : differing) {
    const at::Tensor& own = parameters_.tensor(index);
    if (!own.is_floating_point()) return false;
    const at::Tensor& first = firsts.emplace_back(own.clone());
    group_.broadcast(first, 0, call.as("compare replicas"));
    const double size = std::max(first.abs().max().item<double>(), kLargestNudge);
    far = far ||
          !(own.sub(first).abs().max().item<double>() <= 4 * epsilon_of(own.scalar_type()) * size);
  }
  if (group_.any(far, call.as("compare replicas"))) return false;
  for (std::size_t place = 0; place < differing.size(); ++place) {
    parameters_.tensor(differing[place]).variable_data().copy_(firsts[place]);
  }
  return true;
}

void ConsistencyCheck::refuse(const std::vector<int>& differing, std::uint64_t mine,
                              const Call& call) const {
  constexpr std::size_t kNamed = 4;
  const std::vector<int> others =
      compare_ranks(group_, Dict{{"hash", mine}}, call.as("compare replicas"))->dissenters();
  std::vector<std::string> more;
  for (std::size_t place = 1; place < std::min(differing.size(), kNamed); ++place) {
    more.push_back(parameters_.name(differing[place]));
  }
  if (differing.size() > kNamed) more.push_back(concat(differing.size() - kNamed, " more"));
  throw Error(concat(
      "the replicas have come to differ, as found at ", call.place(), ": parameter ",
      parameters_.name(differing[0]), " is not the same on ", name_ranks(others), " as on rank ",
      group_.state().global_rank(0), more.empty() ? "" : ". Also different: ", join(more),
      ".\nAll ranks must change it alike. Call the replica's backward() and not the loss's; load "
      "weights and add layers before making the Replica, or broadcast them; give the optimizer the "
      "same settings, no local figure such as this rank's loss, and random numbers from "
      "shared_generator(); let no forward edit weights, as Embedding's max_norm does. If the ranks "
      "are meant to differ, turn verify_replicas off."));
}

}  // namespace allstep::detail
