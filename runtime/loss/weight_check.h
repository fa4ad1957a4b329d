#pragma once

#include <allstep/value.h>

#include "runtime/loss/reading.h"
#include "runtime/loss/term_table.h"

// Compares the weights that a program gives with what the graphs of its losses say.
namespace allstep::detail {

/// What one micro-batch says of the loss at a place, with its weight, for contradiction_in().
/// Waits for counts that lie on a device.
Value claims_of(const LabelledLoss& loss, ReadOptions options);

struct Contradiction {
  Refusal refusal;
  std::vector<std::string> lines;  ///< What the ranks gave, and what was read there.
};

/// Takes a List of claims_of() from each rank. Only what changes the gradient is a contradiction,
/// and only what the graph leaves no doubt about.
std::optional<Contradiction> contradiction_in(const std::vector<Value>& claims_of_ranks,
                                              const std::vector<int>& rank_names);

Value to_value(const TermKey& key);
TermKey key_in(const Value& value);

}  // namespace allstep::detail
