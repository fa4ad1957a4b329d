#pragma once

#include <source_location>
#include <string>
#include <utility>

namespace allstep {

/// The last argument of every collective: where it was called, and an optional label.
///
/// Ranks must agree on the label, so it tells apart two collectives of the same shape. They need
/// not agree on the place, which is only reported.
struct Call {
  Call(std::source_location where = std::source_location::current())
      : file(where.file_name()), line(static_cast<int>(where.line())) {}
  Call(const char* text, std::source_location where = std::source_location::current())
      : Call(std::string(text), where) {}
  Call(std::string text, std::source_location where = std::source_location::current())
      : label(std::move(text)), file(where.file_name()), line(static_cast<int>(where.line())) {}

  /// The same place under another label.
  Call as(std::string text) const {
    Call other = *this;
    other.label = std::move(text);
    return other;
  }

  /// The same, for a collective that is part of a model's forward or backward.
  Call as_part_of_model(std::string text) const {
    Call other = as(std::move(text));
    other.in_model = true;
    return other;
  }

  /// "file:line"
  std::string place() const { return std::string(file) + ":" + std::to_string(line); }

  std::string label;
  const char* file;  ///< Never freed.
  int line;
  bool in_model = false;
};

}  // namespace allstep
