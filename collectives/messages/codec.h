#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace allstep::detail::messages {

/// Compresses an array of numbers without loss, into one zstd frame for each byte plane.
///
/// A plane is the same byte of every element. In gradients, the plane of the exponents has few
/// values, and under autocast the low planes are zero. Mixed together they would hardly compress.
///
/// `width` is an element's size: 1, 2, 4 or 8. Data of a length that it does not divide is taken
/// for bytes.
class Codec {
 public:
  Codec();
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  ~Codec();

  /// Returns how much of `room` it has filled, or nothing if `room` is too short.
  std::optional<std::size_t> compress(std::span<const std::byte> data, std::size_t width,
                                      std::span<std::byte> room);

  /// Returns false, and leaves `data` alone, unless `compressed` holds exactly as many bytes as
  /// `data`. The two may overlap.
  [[nodiscard]] bool decompress(std::span<const std::byte> compressed, std::size_t width,
                                std::span<std::byte> data);

 private:
  struct Contexts;

  std::byte* planes_for(std::size_t bytes);

  std::unique_ptr<Contexts> contexts_;
  std::vector<std::byte> planes_;
};

}  // namespace allstep::detail::messages
