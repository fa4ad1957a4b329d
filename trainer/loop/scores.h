#pragma once

#include <allstep/task.h>

#include "trainer/report/record.h"

// Figures of a whole split, which cannot be had from the figures of its batches. A batch is added
// where it lies, without a wait for the device.
namespace allstep::trainer {

/// F1 and AUC, as scikit-learn defines them. With two classes they are those of class 1. With more
/// they are plain means over the classes, each of which stands against all others.
class ClassScores {
 public:
  /// AUC needs every probability at once. Of more than `most_kept` over all ranks, it is left out.
  explicit ClassScores(std::int64_t most_kept) : most_kept_(most_kept) {}

  void add(const at::Tensor& logits, const at::Tensor& labels);
  /// This rank's part for total(), or nothing.
  Value summary() const;
  /// Collective.
  Figures total(const Group& group, const std::vector<Value>& summaries) const;

 private:
  double auc(const Group& group, const at::Tensor& positives) const;

  std::int64_t most_kept_;
  std::int64_t seen_ = 0;  ///< How many logits add() has got.
  at::Tensor counts_;      ///< For each class: its true rows, its predicted rows, and its hits.
  std::vector<at::Tensor> logits_;
  std::vector<at::Tensor> labels_;
};

/// The mean absolute error and R², as plain means over the outputs.
class ValueScores {
 public:
  void add(const at::Tensor& values, const at::Tensor& targets);
  /// This rank's part for total(), or nothing.
  Value summary() const;
  static Figures total(const std::vector<Value>& summaries);

 private:
  void merge(std::int64_t rows, const at::Tensor& sums);

  std::int64_t rows_ = 0;
  /// For each output: the targets' mean, the sum of their squared distances from it, and the sums
  /// of the absolute and of the squared errors.
  at::Tensor sums_;
};

/// Scores the outputs and targets of the outcomes that have any.
class Scores {
 public:
  /// With `needs_auc`, no split is too large for it.
  explicit Scores(bool needs_auc);

  void add(const Outcome& outcome);
  /// Collective.
  Figures total(const Group& group) const;

 private:
  ClassScores classes_;
  ValueScores values_;
};

}  // namespace allstep::trainer
