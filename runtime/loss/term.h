#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

// A loss is a sum of terms: means, sums and penalties, each with a coefficient.
namespace allstep::detail {

/// What a tensor is a function of. Samples have no edges, so they show only as a missing operand.
enum class Origin : std::uint8_t {
  Parameters,
  Anchored,  ///< Parameters, and constants of their shapes, as in a distance to earlier weights.
  Gathered,  ///< What gather_with_grad() gave, and no samples besides.
  Samples,
};

/// How the ranks' values of a term make the global one.
enum class Role : std::uint8_t {
  Mean,  ///< Each counts in proportion to its count.
  Sum,   ///< They add up.
  Once,  ///< They are the same.
};

/// A number that stays on a device if it lies there.
struct Count {
  double on_host = 0;
  at::Tensor on_device;  ///< If defined, it is the count, and `on_host` is 0.
};

/// What makes a term of one rank the same as a term of another.
struct TermKey {
  std::int64_t label = 0;  ///< Of the loss that has the term.
  std::int64_t reduction = 0;
  std::int64_t first_operator = 0;
  std::int64_t parameter = -1;
  std::int64_t ordinal = 0;  ///< Among this rank's terms that agree in all else.
  Role role = Role::Mean;    ///< What the term looks like.
  Origin origin = Origin::Samples;

  /// Whether the term is a loss that came with its weight.
  bool has_weight() const { return reduction == 0 && role == Role::Mean; }
  bool operator==(const TermKey&) const = default;
};

/// Why the graph of one rank does not settle what a term is.
enum class Doubt : std::uint8_t {
  None,
  /// A sum is divided by a plain number. It is a count if `evidence` differs between ranks.
  Divisor,
  /// Dimension 0 is reduced on the way. It is not that of the samples if `evidence` differs.
  Statistic,
  /// A mean over dimension 0 is summed. It is the samples' mean unless `evidence` differs.
  Layout,
  /// Like terms are averaged, and may be one for each sample. No matter if `evidence` is equal.
  Loop,
};

struct LossTerm {
  TermKey key;
  std::size_t branch = 0;
  Count count;  ///< Of a sum, its rows.
  /// The count, or the most that it can be if it lies on a device.
  double size = 0;
  /// Of the mean, the sum or the penalty. It must be equal on all ranks.
  double coefficient = 1;
  /// The coefficient if a mean is taken for a sum, or a sum for a mean. NaN if it cannot be.
  double other_coefficient = std::numeric_limits<double>::quiet_NaN();
  /// Whether a factor equals a size of this share, and so may not be the constant that it seems.
  bool has_size_as_factor = false;
  Doubt doubt = Doubt::None;
  double evidence = 0;

  bool is_empty = false;  ///< It adds nothing, and may be NaN.
  /// Nothing was summed, and the plain divisor is 1: one sample, or max(0, 1).
  bool is_nothing_over_one = false;
  /// Of a sum with a plain divisor: whether that is the number of things summed, if it shows.
  std::optional<bool> divides_by_own_count;
  /// Whether `count` and `coefficient` give each element's part in the loss, whatever the layout.
  bool is_plain = true;
  /// How many terms of its loss differ only in their ordinal.
  int alike = 1;
};

/// The terms of each of several micro-batches, or of one.
using TermLists = std::vector<std::span<const LossTerm>>;

/// One of the losses whose sum is minimised.
struct LabelledLoss {
  at::Tensor loss;  ///< May be undefined.
  std::optional<double> weight;
  std::int64_t label = 0;  ///< Matches it with the other ranks' losses.
};

/// Why a loss has no terms.
struct Obstacle {
  bool is_not_linear = false;  ///< Else it cannot be read, and may be fine.
  std::string what;
  std::size_t loss = 0;
};

}  // namespace allstep::detail
