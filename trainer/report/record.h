#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace allstep::trainer {

using Figures = std::vector<std::pair<std::string, double>>;

/// One line of metrics.jsonl.
struct Record {
  std::string event;
  std::int64_t epoch = 0;
  std::int64_t step = 0;
  std::int64_t samples = 0;
  Figures figures;

  /// Step 0 is left out, and a figure that is not finite is null.
  std::string to_json() const;
  /// "loss 0.4102, accuracy 0.8531".
  std::string figures_text() const;
  const double* find(const std::string& name) const;
  /// Adds a figure, or replaces the one of that name.
  void set(const std::string& name, double value);
};

}  // namespace allstep::trainer
