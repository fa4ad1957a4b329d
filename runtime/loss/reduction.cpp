#include "runtime/loss/reduction.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace allstep::detail {
namespace {

bool is_close(double left, double right) {
  return std::abs(left - right) <= 1e-6 * std::abs(right);
}

std::int64_t rows_of(const GraphEdge& edge) {
  const at::IntArrayRef shape = shape_of(edge);
  return shape.empty() ? 1 : shape[0];
}

/// How many elements go into each of a reduction's.
std::int64_t reduced_size(const GraphEdge& edge) {
  const at::IntArrayRef shape = shape_of(input_of(edge));
  const std::uint64_t reduced = reduced_dimensions(edge);
  std::int64_t size = 1;
  for (std::size_t each = 0; each < shape.size(); ++each) {
    if ((reduced >> each & 1) != 0) size *= shape[each];
  }
  return size;
}

/// Reads one reduction, together with the linear operators on whole tensors right under it.
class ReductionReader {
 public:
  ReductionReader(const GraphEdge& edge, Scalings above, OriginFinder& origins,
                  const ReadOptions& options)
      : top_(edge), scalings_(std::move(above)), origins_(origins), options_(options) {}

  ReducedTerm read() && {
    term_.key.reduction = id_of(top_);
    term_.key.origin = origins_.of(top_);
    if (op_of(top_) == Op::Power) of_rows_ = &input_of(top_);
    if (op_of(top_) != Op::Loss && op_of(top_) != Op::Dot) follow_linear_operators();
    result_.approach = approach_to(*of_rows_, origins_, options_);
    term_.key.first_operator = result_.approach.first_operator;
    term_.key.parameter = result_.approach.parameter;
    items_ = op_of(*of_rows_) == Op::Loss ? items_of(*of_rows_) : elements_of(input_of(*of_rows_));
    note_sizes();

    const bool is_mean = op_of(*of_rows_) == Op::Loss
                             ? reduction_of(*of_rows_) == at::Reduction::Mean
                             : op_of(*of_rows_) == Op::Mean;
    is_mean ? read_mean() : read_sum();
    if (items_ == 0 && is_mean) term_.is_empty = true;
    term_.size =
        term_.count.on_device.defined() ? static_cast<double>(items_) : term_.count.on_host;
    if (term_.doubt != Doubt::Layout) term_.evidence = term_.size;
    if (term_.key.origin == Origin::Samples) note_statistic();
    return std::move(result_);
  }

 private:
  /// The operand of a sum, product or quotient whose other operand is made of parameters.
  const GraphEdge* beside_parameters(const GraphEdge& edge, Op op) {
    const auto operands = operands_of(edge);
    if ((op != Op::Add && op != Op::Multiply && op != Op::Divide) || operands.size() != 2 ||
        !operands[0].is_valid() || !operands[1].is_valid()) {
      return nullptr;
    }
    if (origins_.is_of_parameters(operands[1])) return operands.data();
    return op != Op::Divide && origins_.is_of_parameters(operands[0]) ? &operands[1] : nullptr;
  }

  // In x.mean(0).sum() the reduction that counts is the inner one.
  void follow_linear_operators() {
    if (op_of(top_) != Op::Sum && op_of(top_) != Op::Mean) return;
    bool has_parameters = false;
    bool all_are_means = op_of(top_) == Op::Mean;
    Scalings below;
    for (const GraphEdge* at = &input_of(top_); at != nullptr;) {
      const Op op = op_of(*at);
      if (op == Op::Sum || op == Op::Mean) {
        // Over a sum, a mean or a term of parameters would be right only if the layout is known.
        if (reduces_rows(*at) && op == Op::Sum && (all_are_means || has_parameters)) break;
        if (reduces_rows(*at)) {
          if (op_of(*of_rows_) == Op::Mean) below.push_back(size_of(*of_rows_));
          of_rows_ = at;
          scalings_.append(below.begin(), below.end());
          below.clear();
          term_.doubt = Doubt::Layout;
          term_.evidence = static_cast<double>(elements_of(*at));
          term_.is_plain = has_parameters = false;
        } else if (op == Op::Mean) {
          below.push_back(size_of(*at));
          term_.is_plain = false;
        }
        all_are_means = all_are_means && op == Op::Mean;
        at = &input_of(*at);
      } else if (op == Op::Copy || op == Op::Negate) {
        at = &input_of(*at);
      } else if (const std::optional<Scaling> scaling = scaling_under_reduction(*at)) {
        if (!has_parameters) below.push_back(*scaling);
        at = &input_of(*at);
        // x.sum(1) / x.size(1) is a mean within each sample.
        if (!has_parameters && scaling->divides && op_of(*at) == Op::Sum && !reduces_rows(*at) &&
            scaling->number == static_cast<double>(reduced_size(*at))) {
          below.back().kind = Scaling::Kind::Size;
        }
      } else {
        at = beside_parameters(*at, op);
        has_parameters = true;
      }
    }
    scalings_.append(below.begin(), below.end());
  }

  /// In a share of one, a tensor with a number for each sample looks like a single number.
  std::optional<Scaling> scaling_under_reduction(const GraphEdge& edge) const {
    const Op op = op_of(edge);
    if (op != Op::Multiply && op != Op::Divide) return std::nullopt;
    const std::optional<Scaling> scaling = scaling_of(edge, options_);
    const bool is_single = scaling && constant_of(edge, options_.saved).dim() == 0;
    return is_single ? scaling : std::nullopt;
  }

  static Scaling size_of(const GraphEdge& mean) {
    return {true, Scaling::Kind::Size, static_cast<double>(reduced_size(mean))};
  }

  // A batch may have been flattened on the way, so the rows from before that count too.
  void note_sizes() {
    const GraphEdge* at = &input_of(*of_rows_);
    double product = 1;
    for (const std::int64_t size : shape_of(*at)) {
      result_.sizes.push_back(product *= static_cast<double>(size));
    }
    const at::IntArrayRef shape = shape_of(*at);
    if (shape.size() > 2) {
      result_.sizes.push_back(
          static_cast<double>(shape[0] * c10::multiply_integers(shape.slice(2))));
    }
    if (scalings_.empty()) return;
    for (int depth = 0; depth < 8; ++depth, at = &input_of(*at)) {
      const Op op = op_of(*at);
      if (op == Op::Leaf || op == Op::Layer || op == Op::Custom || op == Op::Lookup) break;
      if (op == Op::Copy) result_.sizes.push_back(static_cast<double>(rows_of(input_of(*at))));
    }
  }

  bool is_size(double number) const {
    return std::ranges::any_of(result_.sizes, [&](double size) { return is_close(number, size); });
  }

  Count count_in(const at::Tensor& tensor) const {
    if (tensor.is_cpu() || options_.fetch_counts) return {number_in(tensor)};
    return {0, tensor};
  }

  /// The product of the scalings that are left, and whether the host knows it in every step.
  std::pair<double, bool> coefficient() const {
    double product = 1;
    bool is_on_host = true;
    for (const Scaling& scaling : scalings_) {
      const double number = coefficient_in(scaling, options_);
      product = scaling.divides ? product / number : product * number;
      is_on_host = is_on_host && (!scaling.on_device.defined() || options_.fetch_counts);
    }
    return {product, is_on_host};
  }

  void read_mean() {
    if (op_of(*of_rows_) != Op::Loss) {
      term_.count = {static_cast<double>(reduced_size(*of_rows_))};
    } else if (has_class_targets(*of_rows_)) {
      term_.count = count_in(total_weight_of(*of_rows_, options_.saved));
    } else {
      term_.count = {static_cast<double>(items_)};
    }
    finish_mean();
  }

  void finish_mean() {
    term_.key.role = Role::Mean;
    const auto [product, is_on_host] = coefficient();
    term_.coefficient = product;
    if (!term_.count.on_device.defined()) {
      // A count that is NaN comes with gradients that are, which the step will report.
      if (!std::isfinite(term_.count.on_host)) term_.count.on_host = 1;
      term_.is_empty = term_.count.on_host == 0;
      if (is_on_host) term_.other_coefficient = product / term_.count.on_host;
      result_.sizes.push_back(term_.count.on_host);
    }
    term_.has_size_as_factor = std::ranges::any_of(scalings_, [&](const Scaling& scaling) {
      return !scaling.divides && scaling.kind != Scaling::Kind::Fraction && scaling.is_fetched &&
             is_size(scaling.number);
    });
  }

  /// Which elements go into the sum, if a mask says so.
  at::Tensor mask() const {
    const Op op = op_of(*of_rows_);
    if (op == Op::Loss || op == Op::Dot) return mask_of(*of_rows_, options_.saved);
    const GraphEdge* at = &input_of(*of_rows_);
    while (op_of(*at) == Op::Copy || op_of(*at) == Op::Negate || op_of(*at) == Op::Sum ||
           scaling_under_reduction(*at)) {
      at = &input_of(*at);
    }
    return mask_of(*at, options_.saved);
  }

  void read_sum() {
    const auto is_count = [](const Scaling& scaling) {
      return scaling.divides && scaling.kind == Scaling::Kind::Tensor;
    };
    const auto is_plain_divisor = [](const Scaling& scaling) {
      return scaling.divides && scaling.kind != Scaling::Kind::Size;
    };
    if (const auto found = std::find_if(scalings_.rbegin(), scalings_.rend(), is_count);
        found != scalings_.rend()) {
      const Scaling divisor = std::move(*found);
      scalings_.erase(std::prev(found.base()));
      read_sum_over_tensor(divisor);
    } else if (std::ranges::any_of(scalings_, is_plain_divisor)) {
      double divisor = 1;
      bool has_size = false;
      for (Scaling& scaling : scalings_) {
        if (!is_plain_divisor(scaling)) continue;
        has_size = has_size || is_size(scaling.number);
        divisor *= std::abs(scaling.number);
        scaling.number = std::copysign(1.0, scaling.number);
      }
      read_sum_over_number(divisor, has_size || is_size(divisor));
    } else {
      read_bare_sum();
    }
  }

  // clamp(min=1) and an added epsilon keep a divisor from being 0, but nothing has been counted.
  void read_sum_over_tensor(const Scaling& divisor) {
    const bool stays = divisor.on_device.defined() && !options_.fetch_counts;
    Count count = stays ? Count{0, divisor.on_device} : Count{divisor.number};
    if (count.on_host < 0) {
      result_.obstacle = Obstacle{true, "a sum is divided by a negative number"};
    }
    const at::Tensor used = count.on_host <= 1 && items_ > 0 ? mask() : at::Tensor();
    if (stays && (used.defined() || items_ == 0)) {
      const at::Tensor counted = count.on_device.gt(1);
      count.on_device = count.on_device * (items_ == 0 ? counted : counted | used.any());
    } else if (count.on_host <= 1 &&
               (items_ == 0 || (used.defined() && !used.any().item<bool>()))) {
      count.on_host = 0;
    }
    term_.count = std::move(count);
    finish_mean();
  }

  void read_sum_over_number(double divisor, bool has_size) {
    term_.count = {divisor};
    // Whoever divides by the mask's sum as a plain number has waited for the device already.
    const at::Tensor used = has_size || items_ == 0 ? at::Tensor() : mask();
    const bool may_look =
        used.defined() && (used.is_cpu() || options_.fetch_coefficients || divisor == 1);
    const double selected = may_look ? used.sum(at::kDouble).item<double>() : -1;
    const bool is_own_count = has_size || is_close(divisor, selected);
    if (!is_own_count) term_.doubt = Doubt::Divisor;
    finish_mean();
    term_.is_nothing_over_one = divisor == 1 && (items_ == 0 || selected == 0);
    if (divisor > 1 || !(is_own_count || term_.is_nothing_over_one)) {
      term_.divides_by_own_count = is_own_count;
    }
    term_.is_empty = term_.is_empty || term_.is_nothing_over_one || (items_ == 0 && divisor < 1);
  }

  void read_bare_sum() {
    term_.key.role = Role::Sum;
    term_.is_empty = items_ == 0;
    auto count = static_cast<double>(rows_of(input_of(*of_rows_)));
    for (const Scaling& scaling : scalings_) {
      const double inverse = 1 / std::abs(scaling.number);
      const bool is_of_count =
          scaling.kind == Scaling::Kind::Tensor && is_close(inverse, std::round(inverse));
      if (scaling.divides || inverse < 1.5 || !(is_size(inverse) || is_of_count)) continue;
      term_.has_size_as_factor = true;
      count = std::round(inverse);
    }
    term_.count = {count};
    const auto [product, is_on_host] = coefficient();
    term_.coefficient = product;
    if (is_on_host) term_.other_coefficient = product * count;
    if (options_.fetch_coefficients && items_ > 1) look_for_normalised_weights();
  }

  // (losses * (mask / mask.sum())).sum() is a mean, whose count the graph does not hold.
  void look_for_normalised_weights() {
    const at::Tensor weights = mask();
    const std::int64_t rows = rows_of(input_of(*of_rows_));
    if (!weights.defined() || !weights.is_floating_point() || rows < 2 || weights.dim() == 0 ||
        weights.size(0) != rows) {
      return;
    }
    if (std::abs(weights.sum(at::kDouble).item<double>() - 1) < 1e-4 &&
        weights.max().item<double>() < 1) {
      result_.obstacle = Obstacle{false, "the factors in a sum add up to 1, which hides its count"};
    }
  }

  void note_statistic() {
    const GraphEdge& statistic = result_.approach.statistic;
    if (!statistic.is_valid()) return;
    term_.is_plain = false;
    const GraphEdge& input = input_of(*of_rows_);
    const bool is_spread_again = shape_of(input).size() >= shape_of(input_of(statistic)).size() ||
                                 shape_of(statistic).empty();
    if (is_spread_again || result_.approach.statistic_is_surely_of_batch) {
      result_.obstacle = Obstacle{result_.approach.statistic_is_surely_of_batch,
                                  concat(name_of(statistic), " over dimension 0 of ",
                                         shape_of(input_of(statistic)), " lies within a term")};
    } else {
      term_.doubt = Doubt::Statistic;
      term_.evidence = static_cast<double>(rows_of(input));
    }
  }

  const GraphEdge& top_;
  const GraphEdge* of_rows_ = &top_;  ///< The reduction that removes the samples' dimension.
  Scalings scalings_;
  OriginFinder& origins_;
  const ReadOptions& options_;
  ReducedTerm result_;
  LossTerm& term_ = result_.term;
  std::int64_t items_ = 0;
};

}  // namespace

double number_in(const at::Tensor& tensor) {
  // item() would take longer than all the rest of reading a loss.
  if (tensor.is_cpu() && tensor.has_storage() && !tensor.is_neg()) {
    if (tensor.scalar_type() == at::kFloat) return *tensor.const_data_ptr<float>();
    if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  }
  return tensor.item<double>();
}

std::optional<Scaling> scaling_of(const GraphEdge& edge, const ReadOptions& options) {
  const auto operands = operands_of(edge);
  const bool divides = op_of(edge) == Op::Divide;
  if (std::ranges::count_if(operands, &GraphEdge::is_valid) != 1 ||
      (divides && !operands[0].is_valid())) {
    return std::nullopt;
  }
  const at::Tensor constant = constant_of(edge, options.saved);
  if (constant.numel() != 1) return std::nullopt;
  Scaling scaling{divides, Scaling::Kind::Tensor};
  if (constant.unsafeGetTensorImpl()->is_wrapped_number() || op_of(edge) == Op::Where) {
    const bool is_whole = constant.scalar_type() == at::kLong;
    scaling.kind = is_whole ? Scaling::Kind::Whole : Scaling::Kind::Fraction;
  }
  if (!constant.is_cpu()) {
    scaling.on_device = constant;
    scaling.is_fetched = false;
  }
  // A divisor may be a count, which only read_reduction() can tell.
  if (constant.is_cpu() || options.fetch_counts || (options.fetch_coefficients && !divides)) {
    scaling.number = number_in(constant);
    scaling.is_fetched = true;
  }
  return scaling;
}

double coefficient_in(const Scaling& scaling, const ReadOptions& options) {
  return scaling.is_fetched || !options.fetch_coefficients ? scaling.number
                                                           : number_in(scaling.on_device);
}

bool is_linear_reduction(const GraphEdge& edge) {
  switch (op_of(edge)) {
    case Op::Sum:
    case Op::Mean:
    case Op::Dot:
      return true;
    case Op::Loss:
      return reduction_of(edge) != at::Reduction::None || shape_of(edge).empty();
    case Op::Norm:
      return exponent_of(edge) == 1;
    case Op::Power:
      return op_of(input_of(edge)) == Op::Norm && exponent_of(edge) == exponent_of(input_of(edge));
    default:
      return false;
  }
}

ReducedTerm read_reduction(const GraphEdge& edge, Scalings above, OriginFinder& origins,
                           const ReadOptions& options) {
  return ReductionReader(edge, std::move(above), origins, options).read();
}

}  // namespace allstep::detail
