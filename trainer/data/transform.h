#pragma once

#include <optional>

#include "trainer/config/config.h"
#include "trainer/data/array.h"
#include "trainer/data/image.h"

namespace allstep::trainer {

/// The seed of a training sample's augmentation. Evaluation has none.
using Augmentation = std::optional<std::uint64_t>;

/// Turns a stored sample into a model's input: resize, crop, flip. Real is float or double.
class Transform {
 public:
  /// The [channels, height, width] that the config makes of a picture.
  static Shape picture_shape(const DataConfig& config, const Shape& stored);

  /// `shape` is that of the model's input.
  Transform(const Config& config, Shape shape);

  /// Whether pictures must be stored in the model's height and width.
  bool needs_equal_sizes() const { return config_.resize.empty() && config_.crop.empty(); }
  bool changes_geometry() const {
    return !needs_equal_sizes() || config_.flip || config_.padding > 0;
  }
  const Shape& shape() const { return shape_; }
  /// A picture loses nothing by being decoded with only this shorter side. 0 if it does.
  std::int64_t enough_pixels() const;

  template <typename Pixel, typename Real>
  void apply(const PixelView<Pixel>& picture, Augmentation seed, Real* out) const;

 private:
  DataConfig config_;
  Shape shape_;
};

/// Subtracts the mean, and divides by the spread.
template <typename Real>
void normalise(Real* values, std::int64_t count, Real mean, Real spread);

}  // namespace allstep::trainer
