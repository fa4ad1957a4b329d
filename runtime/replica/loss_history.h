#pragma once

#include <allstep/replica.h>

#include <deque>

#include "runtime/base/exit_check.h"
#include "runtime/kernels/readback.h"
#include "runtime/loss/term_table.h"

namespace allstep::detail {

/// A StepResult whose weights may still lie on the device.
struct LastStep : StepResult {
  at::Tensor weights_on_device;

  /// Waits for the device if they do.
  void fetch_weights();
};

/// What a step under accumulation has divided its means by, beside what they turned out to count.
struct Proportions {
  std::vector<double> assumed;
  std::vector<double> counted;
  /// Whether the gradients held something that no factor may be applied to.
  bool must_be_equal = false;

  /// What the gradients must be divided by. None if no single number will do.
  std::optional<double> divisor() const;
  std::string explain(const std::string& place) const;
};

/// What a replica's steps have shown about its losses. It is the same on all ranks.
class LossHistory {
 public:
  TermTable& terms() { return terms_; }

  /// Whether this is one of the first steps with these terms, in which a check may cost a
  /// collective or a wait for the device.
  bool is_early() const { return early_steps_ > 0; }
  void notice_new_terms() { early_steps_ = kEarlySteps; }
  /// Whether a step has shown that the terms must be counted before the first backward.
  bool needs_totals(int generation) const { return needs_totals_in_ == generation; }
  void notice_need_for_totals() { needs_totals_in_ = generation_; }
  /// Throws if an earlier step's Proportions, which the device has now delivered, do not hold.
  void open_step(int generation);
  void end_step(const at::Tensor& loss);

  /// Takes Proportions that lie on the device, as the rows of a matrix.
  void check_later(const at::Tensor& assumed_and_counted, bool must_be_equal, const Call& call);

  /// Keeps the global loss of each step from now on, for an optimizer's closure.
  void record_losses() { recorded_.emplace(); }
  std::vector<at::Tensor> take_recorded_losses();

 private:
  static constexpr int kEarlySteps = 3;

  struct Unchecked {
    Readback rows;
    bool must_be_equal = false;
    std::string place;
    std::int64_t step = 0;
  };

  /// Empty if all that ended at least `age` steps ago hold.
  std::string find_fault(std::int64_t age);

  TermTable terms_;
  std::optional<int> generation_;
  std::optional<int> needs_totals_in_;  ///< A generation, since one that joins knows of no other.
  int early_steps_ = kEarlySteps;
  std::int64_t steps_ = 0;
  std::deque<Unchecked> unchecked_;
  std::optional<std::vector<at::Tensor>> recorded_;
  ExitCheck exit_check_{[this] { return find_fault(0); }};
};

std::vector<double> numbers_in(const at::Tensor& vector);

}  // namespace allstep::detail
