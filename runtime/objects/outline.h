#pragma once

#include <allstep/value.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// A value without its tensors' elements, as the bytes that ranks send each other. Each part is its
// kind and then its content, in the format of common/wire.h.
namespace allstep::detail {

struct Outline {
  enum class Sparse : std::uint8_t { MadeDense, Kept };

  static Outline of(const Value& value, Sparse sparse = Sparse::MadeDense);
  /// The outline of Tuple{first, second}, without the copies that making that tuple takes.
  static Outline of_pair(const Value& first, const Value& second);

  std::string bytes;
  std::vector<at::Tensor> tensors;  ///< Dense and plain, in the order in which `bytes` has them.
};

/// The value, with new tensors on the CPU. They are added to `unfilled`, for the caller to fill.
Value read_outline(std::string_view bytes, std::vector<at::Tensor>& unfilled);

}  // namespace allstep::detail
