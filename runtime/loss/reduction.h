#pragma once

#include "runtime/loss/reading.h"

// From one reduction, and the numbers that it is multiplied and divided by, to a term.
namespace allstep::detail {

/// The one element of a tensor. Waits if that lies on a device.
double number_in(const at::Tensor& tensor);

/// A number without a gradient on the way from a loss to a reduction.
struct Scaling {
  enum class Kind : std::uint8_t {
    Fraction,  ///< A plain number, as are the next two.
    Whole,
    Size,  ///< The size of a dimension that a mean is over.
    Tensor,
  };

  bool divides = false;
  Kind kind = Kind::Fraction;
  double number = 1;     ///< Stays 1 if it has not been fetched.
  at::Tensor on_device;  ///< If it lies there.
  bool is_fetched = true;
};

using Scalings = c10::SmallVector<Scaling, 6>;

/// The scaling by a Multiply, Divide or Where, if it has one operand with a gradient and the other
/// is a single number that does not get divided.
std::optional<Scaling> scaling_of(const GraphEdge& edge, const ReadOptions& options);

/// The number of a scaling that has turned out to be no count.
double coefficient_in(const Scaling& scaling, const ReadOptions& options);

/// Whether the node's result is a sum or a mean over the elements of a tensor.
bool is_linear_reduction(const GraphEdge& edge);

struct ReducedTerm {
  LossTerm term;
  Approach approach;
  /// The sizes that a factor of the loss is likely to be, if it is no constant.
  c10::SmallVector<double, 8> sizes;
  std::optional<Obstacle> obstacle;
};

/// `above` are the scalings from the loss down to the reduction.
ReducedTerm read_reduction(const GraphEdge& edge, Scalings above, OriginFinder& origins,
                           const ReadOptions& options);

}  // namespace allstep::detail
