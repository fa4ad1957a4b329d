#pragma once

#include <optional>

#include "trainer/data/dataset.h"

// Which files, or which arrays in a .npz file, are the inputs and the targets of each part.
namespace allstep::trainer {

struct Arrays {
  Array inputs;
  std::optional<Array> targets;
};

struct ArrayParts {
  Arrays train;
  std::optional<Arrays> validation;
  std::optional<Arrays> test;
};

/// Finds the arrays of data.path.
ArrayParts find_arrays(const DataContext& context);
/// Finds the arrays of --input.
Arrays find_arrays(const DataContext& context, const Path& path, bool labelled);

}  // namespace allstep::trainer
