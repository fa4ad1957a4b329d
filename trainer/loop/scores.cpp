#include "trainer/loop/scores.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <allstep/gather.h>

#include <cmath>
#include <limits>

#include "trainer/loop/agreement.h"

namespace allstep::trainer {
namespace {

using at::Tensor;

constexpr std::int64_t kMostLogitsForAuc = std::int64_t{1} << 24;

// Rows of ClassScores::counts_.
constexpr std::int64_t kTrue = 0;
constexpr std::int64_t kPredicted = 1;
constexpr std::int64_t kHits = 2;
// Rows of ValueScores::sums_.
constexpr std::int64_t kMean = 0;
constexpr std::int64_t kSpread = 1;
constexpr std::int64_t kAbsoluteError = 2;
constexpr std::int64_t kSquaredError = 3;

/// The mean of the classes' figures, without those that are undefined.
double mean_of_defined(const Tensor& figures) { return figures.nanmean().item<double>(); }

std::string other_widths(const Tensor& one, const Tensor& other) {
  return concat("the task's outputs have ", one.size(1), " columns in one batch, and ",
                other.size(1), " in another");
}

/// The ranks' summaries of one kind, without those of ranks that have none.
std::vector<Value> summaries_of(const std::vector<Value>& of_ranks, std::size_t kind) {
  std::vector<Value> found;
  for (const Value& both : of_ranks) {
    if (both[kind].is_none()) continue;
    const auto& mine = found.emplace_back(both[kind])[1].as<Tensor>();
    const auto& first = found[0][1].as<Tensor>();
    if (mine.sizes() != first.sizes()) throw SharedError(other_widths(first, mine));
  }
  return found;
}

std::int64_t count_in(const Value& summary) { return summary[std::size_t{0}].as<std::int64_t>(); }

}  // namespace

void ClassScores::add(const Tensor& logits, const Tensor& labels) {
  if (!counts_.defined()) counts_ = at::zeros({3, logits.size(1)}, labels.options());
  if (logits.size(1) != counts_.size(1)) refuse(other_widths(counts_, logits));
  const Tensor counted = labels.ge(0).to(at::kLong);
  const Tensor predicted = logits.argmax(1);
  counts_[kTrue].scatter_add_(0, labels.clamp_min(0), counted);
  counts_[kPredicted].scatter_add_(0, predicted, counted);
  counts_[kHits].scatter_add_(0, predicted, predicted.eq(labels).to(at::kLong));
  seen_ += logits.numel();
  // Copies, since a view would keep all of its base, and the model may write there again.
  if (seen_ <= most_kept_) {
    logits_.push_back(logits.clone());
    labels_.push_back(labels.clone());
  } else {
    logits_.clear();
    labels_.clear();
  }
}

Value ClassScores::summary() const {
  return counts_.defined() ? Value(Tuple{seen_, counts_.cpu()}) : Value();
}

Figures ClassScores::total(const Group& group, const std::vector<Value>& summaries) const {
  if (summaries.empty()) return {};
  std::int64_t seen = 0;
  Tensor counts = at::zeros_like(summaries[0][1].as<Tensor>(), at::kDouble);
  for (const Value& summary : summaries) {
    seen += count_in(summary);
    counts += summary[1].as<Tensor>();
  }
  const Tensor f1 = counts[kHits].mul(2).div(counts[kTrue].add(counts[kPredicted]));
  Figures figures{
      {"f1", f1.size(0) == 2 ? f1[1].nan_to_num(0).item<double>() : mean_of_defined(f1)}};
  if (seen <= most_kept_) figures.emplace_back("auc", auc(group, counts[kTrue]));
  return figures;
}

// A class's AUC is the share of the pairs of one of its rows and another row in which its own row
// gives it the higher probability. So only each row's probability of its true class goes to the
// other ranks, which count the pairs that it makes with their rows.
double ClassScores::auc(const Group& group, const Tensor& positives) const {
  const std::int64_t classes = positives.size(0);
  Tensor labels = logits_.empty() ? at::zeros({0}, at::kLong) : at::cat(labels_).cpu();
  const Tensor counted = labels.ge(0).nonzero().flatten();
  labels = labels.index_select(0, counted);
  const Tensor probabilities =
      logits_.empty() ? at::zeros({0, classes}, at::kDouble)
                      : at::cat(logits_).cpu().index_select(0, counted).softmax(1, at::kDouble);
  const Value all = gather(group, Tuple{probabilities.gather(1, labels.unsqueeze(1)), labels});
  const Tensor by_class =
      all[std::size_t{0}].as<Tensor>().flatten().index_select(0, all[1].as<Tensor>().argsort());
  if (by_class.isnan().any().item<bool>()) return NAN;

  const Tensor won = at::zeros_like(positives);
  for (std::int64_t c = 0, first = 0; c < classes; ++c) {
    const Tensor own = by_class.narrow(0, first, positives[c].item<std::int64_t>());
    first += own.size(0);
    if (own.size(0) == 0 || (classes == 2 && c == 0)) continue;
    const Tensor others =
        std::get<0>(probabilities.select(1, c).masked_select(labels.ne(c)).sort());
    // A tie is half a win.
    const Tensor below = at::searchsorted(others, own).sum();
    const Tensor not_above = at::searchsorted(others, own, false, /*right=*/true).sum();
    won[c].fill_(static_cast<double>(below.add(not_above).item<std::int64_t>()) / 2);
  }
  const Tensor pairs = positives.mul(positives.sum().sub(positives));
  const Tensor areas = gather(group, won.unsqueeze(0)).as<Tensor>().sum(0).div(pairs);
  return classes == 2 ? areas[1].item<double>() : mean_of_defined(areas);
}

void ValueScores::add(const Tensor& values, const Tensor& targets) {
  const Tensor wanted = targets.to(at::kDouble).reshape({targets.size(0), -1});
  const Tensor errors = values.reshape(wanted.sizes()).to(at::kDouble).sub(wanted);
  if (rows_ > 0 && wanted.size(1) != sums_.size(1)) refuse(other_widths(sums_, wanted));
  // Taken from the first row, so that a constant target has no spread at all.
  const Tensor mean = wanted.sub(wanted[0]).mean(0).add(wanted[0]);
  merge(wanted.size(0), at::stack({mean, wanted.sub(mean).square().sum(0), errors.abs().sum(0),
                                   errors.square().sum(0)}));
}

// Chan's rule, which loses nothing to targets with a large offset.
void ValueScores::merge(std::int64_t rows, const Tensor& sums) {
  if (rows_ == 0) {
    sums_ = sums.clone();
  } else {
    const double share = static_cast<double>(rows) / static_cast<double>(rows_ + rows);
    const Tensor distance = sums[kMean].sub(sums_[kMean]);
    sums_.slice(0, kSpread).add_(sums.slice(0, kSpread));
    sums_[kSpread].add_(distance.square(), static_cast<double>(rows_) * share);
    sums_[kMean].add_(distance, share);
  }
  rows_ += rows;
}

Value ValueScores::summary() const {
  return rows_ > 0 ? Value(Tuple{rows_, sums_.cpu()}) : Value();
}

Figures ValueScores::total(const std::vector<Value>& summaries) {
  if (summaries.empty()) return {};
  ValueScores all;
  for (const Value& summary : summaries) all.merge(count_in(summary), summary[1].as<Tensor>());
  const Tensor errors = all.sums_[kSquaredError];
  const Tensor spread = all.sums_[kSpread];
  // A constant target scores 1 if it is met exactly, and else 0.
  const Tensor r2 = errors.div(spread).neg().add(1).where(spread.ne(0), errors.eq(0));
  return {{"mae", all.sums_[kAbsoluteError].mean().item<double>() / static_cast<double>(all.rows_)},
          {"r2", all.rows_ < 2 ? NAN : r2.mean().item<double>()}};
}

Scores::Scores(bool needs_auc)
    : classes_(needs_auc ? std::numeric_limits<std::int64_t>::max() : kMostLogitsForAuc) {}

void Scores::add(const Outcome& outcome) {
  const Tensor& outputs = outcome.outputs;
  if (!outputs.defined() && !outcome.targets.defined()) return;
  if (!outputs.defined() || !outcome.targets.defined())
    refuse("the task's compute() must give both outputs and targets, or neither");
  const Tensor targets = outcome.targets.to(outputs.device());
  const bool has_values = targets.is_floating_point();
  const bool same_rows =
      outputs.dim() > 0 && targets.dim() > 0 && outputs.size(0) == targets.size(0);
  if (!same_rows || (has_values ? outputs.numel() != targets.numel()
                                : outputs.dim() > 2 || targets.numel() != targets.size(0))) {
    refuse("the task's compute() gave outputs of the shape ", outputs.sizes(), " and targets of ",
           targets.sizes(), ", but ",
           has_values ? "floating-point targets need outputs of their own shape"
                      : "classes need outputs of [rows, classes] and targets of [rows]");
  }
  const std::int64_t rows = targets.size(0);
  if (rows == 0) return;
  if (has_values) return values_.add(outputs, targets);
  Tensor logits = outputs.reshape({rows, -1});
  // A single logit is that of class 1, against 0 for class 0.
  if (logits.size(1) == 1) logits = at::cat({at::zeros_like(logits), logits}, 1);
  classes_.add(logits, targets.flatten().to(at::kLong));
}

Figures Scores::total(const Group& group) const {
  const std::vector<Value> of_ranks =
      gather_each(group, Tuple{classes_.summary(), values_.summary()});
  Figures figures = classes_.total(group, summaries_of(of_ranks, 0));
  for (auto& figure : ValueScores::total(summaries_of(of_ranks, 1)))
    figures.push_back(std::move(figure));
  return figures;
}

}  // namespace allstep::trainer
