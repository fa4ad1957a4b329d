#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "runtime/loss/nodes.h"
#include "runtime/loss/term.h"

// What lies under a node of the graph.
namespace allstep::detail {

/// A parameter's index, which is the same on all ranks. None for any other tensor.
using FindParameter = std::function<std::optional<int>(const at::Tensor&)>;

struct ReadOptions {
  FindParameter find_parameter;
  /// Whether the graph may hold a node of gather_with_grad().
  bool has_gathers = false;
  /// Whether to wait for the coefficients that lie on a device, so that they can be compared.
  bool fetch_coefficients = false;
  /// The same for counts.
  bool fetch_counts = false;
  SavedTensors saved = SavedTensors::Unpack;
};

class OriginFinder {
 public:
  explicit OriginFinder(const ReadOptions& options) : options_(options) {}

  Origin of(const GraphEdge& edge) { return find(edge, 0); }
  bool is_of_parameters(const GraphEdge& edge) { return of(edge) <= Origin::Anchored; }

 private:
  Origin find(const GraphEdge& edge, int depth);
  /// What the operands without a gradient add.
  Origin of_constants(const GraphEdge& edge, Op op) const;

  const ReadOptions& options_;
  std::unordered_map<const void*, Origin> forks_;
};

/// The operators between a reduction and the model's last layer.
struct Approach {
  /// The first parameter under the reduction, or -1, and the first operator that is no change of
  /// shape. They tell terms with the same kind of reduction apart.
  int parameter = -1;
  std::uint32_t first_operator = 0;
  const void* last_layer = nullptr;
  bool picks_rows = false;

  /// A reduction over dimension 0, which is that of the samples unless the layout is time-first.
  GraphEdge statistic;
  bool statistic_is_surely_of_batch = false;
};

Approach approach_to(const GraphEdge& reduction, OriginFinder& origins, const ReadOptions& options);

/// Whether the node reduces dimension 0 of a tensor that is no stack.
bool reduces_rows(const GraphEdge& edge);

/// The tensor before any casts and changes of shape.
const GraphEdge& before_copies(const GraphEdge& edge);

}  // namespace allstep::detail
