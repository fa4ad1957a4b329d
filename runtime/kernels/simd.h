#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// The passes over gradients and weights that a CPU step makes, for float32 and float64.
namespace allstep::detail {

enum class Precision : std::uint8_t { Single, Double };

/// The same elements in the memory of one rank or of all, in rank order.
using Copies = std::span<std::byte* const>;

/// How results are written. To stream is to replace without reading the old values into the cache,
/// and needs a target that is aligned to a cache line.
enum class Write : std::uint8_t { Replace, Stream, Add };

/// What suits a model of so many bytes: streaming, if it would not stay in the cache anyway.
constexpr Write replacing(std::size_t model_bytes) {
  return model_bytes > (std::size_t{8} << 20) ? Write::Stream : Write::Replace;
}

/// Writes scale * source to `target`. Returns whether all results are finite.
bool store_scaled(Precision precision, const void* source, double scale, Write write, void* target,
                  std::size_t count);

/// Sums the copies into `target`, which may be one of them, and returns the sum of its squares.
double sum_and_square(Precision precision, Copies sources, void* target, std::size_t count);

/// One optimizer step of one parameter, with all that is the same for its elements worked out.
struct UpdateCoefficients {
  bool adam = false;
  double gradient_scale = 1;
  double coupled_decay = 0;  ///< Adds this much of the weight to the gradient.
  double weight_kept = 1;    ///< AdamW's decay.
  double step_size = 0;
  double momentum = 0;        ///< The first moment keeps this much,
  double gradient_share = 1;  ///< and takes this much of the gradient.
  bool nesterov = false;
  double beta2 = 0;
  double inverse_root_correction = 1;
  double eps = 0;
  Write to_peers = Write::Replace;  ///< Or Stream.
};

/// Sums the gradients, updates weights[0] and the moments, and writes the result to all weights.
/// The moments that the algorithm does not use are null.
void apply_update(Precision precision, const UpdateCoefficients& update, Copies gradients,
                  Copies weights, void* first_moment, void* second_moment, std::size_t count);

/// A hash that is the same on every processor, and 0 for bytes that are all zero.
std::uint64_t fingerprint(const void* data, std::size_t bytes);

}  // namespace allstep::detail
