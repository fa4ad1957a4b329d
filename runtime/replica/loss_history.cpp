#include "runtime/replica/loss_history.h"

#include <cmath>

#include "common/text.h"

namespace allstep::detail {

std::vector<double> numbers_in(const at::Tensor& vector) {
  const at::Tensor on_host = vector.cpu().contiguous();
  const std::span numbers(on_host.const_data_ptr<double>(), on_host.numel());
  return {numbers.begin(), numbers.end()};
}

void LastStep::fetch_weights() {
  if (weights_on_device.defined()) weights = numbers_in(std::exchange(weights_on_device, {}));
}

std::optional<double> Proportions::divisor() const {
  std::optional<double> common = must_be_equal ? std::optional(1.0) : std::nullopt;
  for (std::size_t term = 0; term < counted.size(); ++term) {
    if (counted[term] == 0) continue;
    const double ratio = counted[term] / assumed[term];
    if (common && std::abs(ratio - *common) > 1e-6 * ratio) return std::nullopt;
    common = common.value_or(ratio);
  }
  return common.value_or(1);
}

std::string Proportions::explain(const std::string& place) const {
  return concat(
      "the means in the loss at ", place, " counted ", join(counted),
      " over the step's micro-batches, but were weighed as if by ", join(assumed),
      ", and no single factor can mend that. Give this rank's total for "
      "each of them, in that order, to begin_step() or in a Task's weights. Or do not accumulate");
}

void LossHistory::open_step(int generation) {
  // A rank that has just joined knows nothing of earlier steps, so all ranks start over.
  if (std::exchange(generation_, generation) != generation) {
    terms_ = {};
    unchecked_.clear();
    steps_ = 0;
    notice_new_terms();
  }
  if (const std::string fault = find_fault(2); !fault.empty()) throw Error(fault);
}

void LossHistory::end_step(const at::Tensor& loss) {
  ++steps_;
  early_steps_ = std::max(early_steps_ - 1, 0);
  if (recorded_) recorded_->push_back(loss);
}

void LossHistory::check_later(const at::Tensor& assumed_and_counted, bool must_be_equal,
                              const Call& call) {
  unchecked_.push_back({Readback(assumed_and_counted), must_be_equal, call.place(), steps_});
  if (!is_early()) return;
  if (const std::string fault = find_fault(0); !fault.empty()) throw Error(fault);
}

std::string LossHistory::find_fault(std::int64_t age) {
  while (!unchecked_.empty() && unchecked_.front().step + age <= steps_) {
    const Unchecked step = std::move(unchecked_.front());
    unchecked_.pop_front();
    const at::Tensor& rows = step.rows.get();
    const Proportions proportions{numbers_in(rows[0]), numbers_in(rows[1]), step.must_be_equal};
    if (proportions.divisor()) continue;
    unchecked_.clear();
    return proportions.explain(step.place);
  }
  return {};
}

std::vector<at::Tensor> LossHistory::take_recorded_losses() {
  return std::exchange(recorded_, std::nullopt).value_or(std::vector<at::Tensor>());
}

}  // namespace allstep::detail
