#include "trainer/data/transform.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include "common/hash.h"

namespace allstep::trainer {
namespace {

/// Along one axis: the stored pixels that each pixel of the result is a weighted sum of.
template <typename Real>
class Filter {
 public:
  /// Scales `stored` pixels to `scaled` with Pillow's antialiased bilinear filter, and keeps `kept`
  /// of them from `offset` on. Those outside the picture get no weights, and so come out black.
  Filter(std::int64_t stored, std::int64_t scaled, std::int64_t offset, std::int64_t kept)
      : firsts_(kept), ends_(kept + 1), lowest_(stored) {
    const double ratio = static_cast<double>(stored) / static_cast<double>(scaled);
    const double reach = stored == scaled ? 0.5 : std::max(ratio, 1.0);
    for (std::int64_t i = 0; i < kept; ++i) {
      if (i + offset >= 0 && i + offset < scaled) {
        const double centre = (static_cast<double>(i + offset) + 0.5) * ratio;
        firsts_[i] = std::max<std::int64_t>(std::llround(centre - reach), 0);
        add_weights(firsts_[i], std::min<std::int64_t>(std::llround(centre + reach), stored),
                    centre, reach);
      }
      ends_[i + 1] = weights_.size();
    }
  }

  /// The range of stored pixels that have a weight.
  std::int64_t lowest() const { return std::min(lowest_, end_); }
  std::int64_t end() const { return end_; }

  std::int64_t first(std::int64_t i) const { return firsts_[i]; }
  std::span<const Real> weights(std::int64_t i) const {
    return std::span(weights_).subspan(ends_[i], ends_[i + 1] - ends_[i]);
  }

 private:
  void add_weights(std::int64_t first, std::int64_t end, double centre, double reach) {
    const auto tent = [&](std::int64_t at) {
      return std::max(0.0, 1 - std::abs(static_cast<double>(at) + 0.5 - centre) / reach);
    };
    double sum = 0;
    for (std::int64_t at = first; at < end; ++at) sum += tent(at);
    for (std::int64_t at = first; at < end; ++at) weights_.push_back(tent(at) / sum);
    lowest_ = std::min(lowest_, first);
    end_ = end;
  }

  std::vector<std::int64_t> firsts_;
  std::vector<std::size_t> ends_;
  std::vector<Real> weights_;
  std::int64_t lowest_;
  std::int64_t end_ = 0;
};

/// Adds `gain` times one channel of the picture, filtered, to a plane of `height` by `width`.
template <typename Pixel, typename Real>
void add_channel(const PixelView<Pixel>& picture, std::int64_t channel, Real gain,
                 const Filter<Real>& rows, const Filter<Real>& columns, std::int64_t height,
                 std::int64_t width, Real* plane) {
  std::vector<Real> narrowed((rows.end() - rows.lowest()) * width);
  Real* next = narrowed.data();
  for (std::int64_t y = rows.lowest(); y < rows.end(); ++y) {
    const Pixel* row = picture.origin + channel * picture.channel_step + y * picture.row_step;
    for (std::int64_t x = 0; x < width; ++x) {
      Real sum = 0;
      std::int64_t at = columns.first(x);
      for (const Real weight : columns.weights(x)) sum += weight * row[at++ * picture.column_step];
      *next++ = sum;
    }
  }
  for (std::int64_t y = 0; y < height; ++y) {
    std::int64_t at = rows.first(y) - rows.lowest();
    for (const Real weight : rows.weights(y)) {
      const Real* row = &narrowed[at++ * width];
      for (std::int64_t x = 0; x < width; ++x) plane[y * width + x] += gain * weight * row[x];
    }
  }
}

std::array<std::int64_t, 2> scaled_size(const Shape& resize, std::int64_t height,
                                        std::int64_t width) {
  if (resize.empty()) return {height, width};
  if (resize.size() == 2) return {resize[0], resize[1]};
  const std::int64_t shorter = std::min(height, width);
  return {resize[0] * height / shorter, resize[0] * width / shorter};
}

std::int64_t crop_offset(std::int64_t size, std::int64_t kept, std::int64_t padding,
                         Augmentation draw) {
  // Halves go to the even side, as in torchvision.
  if (!draw) return std::llrint(static_cast<double>(size - kept) / 2);
  const std::int64_t slack = size + 2 * padding - kept;
  const auto moved = static_cast<std::int64_t>(*draw % (std::abs(slack) + 1));
  return (slack < 0 ? -moved : moved) - padding;
}

}  // namespace

Shape Transform::picture_shape(const DataConfig& config, const Shape& stored) {
  const Shape& sides = config.crop.empty() ? config.resize : config.crop;
  const std::int64_t channels = config.channels.value_or(stored[0]);
  if (sides.empty()) return {channels, stored[1], stored[2]};
  return {channels, sides.front(), sides.back()};
}

Transform::Transform(const Config& config, Shape shape)
    : config_(config.data), shape_(std::move(shape)) {}

std::int64_t Transform::enough_pixels() const {
  return config_.resize.empty() ? 0 : 2 * std::ranges::max(config_.resize);
}

template <typename Pixel, typename Real>
void Transform::apply(const PixelView<Pixel>& picture, Augmentation seed, Real* out) const {
  const std::int64_t channels = shape_[0];
  const std::int64_t height = shape_[1];
  const std::int64_t width = shape_[2];
  const std::int64_t area = height * width;
  const auto draw = [&](int which) {
    return seed ? Augmentation(detail::mix(*seed, which)) : seed;
  };
  const auto [tall, wide] = scaled_size(config_.resize, picture.height, picture.width);
  const Filter<Real> rows(picture.height, tall, crop_offset(tall, height, config_.padding, draw(0)),
                          height);
  const Filter<Real> columns(picture.width, wide,
                             crop_offset(wide, width, config_.padding, draw(1)), width);

  std::fill_n(out, channels * area, Real{0});
  if (channels == 1 && picture.channels >= 3) {
    constexpr std::array<Real, 3> kLuma{0.299, 0.587, 0.114};
    for (int c = 0; c < 3; ++c)
      add_channel(picture, c, kLuma[c], rows, columns, height, width, out);
  } else {
    const bool grey = picture.channels < channels;
    for (std::int64_t c = 0; c < channels; ++c) {
      if (grey && c > 0) {
        std::copy_n(out, area, out + c * area);
      } else {
        add_channel(picture, c, Real{1}, rows, columns, height, width, out + c * area);
      }
    }
  }
  if (config_.flip && seed && *draw(2) % 2 == 1) {
    for (Real* row = out; row != out + channels * area; row += width)
      std::reverse(row, row + width);
  }
  if (const auto white = static_cast<Real>(picture.white); white != 1) {
    std::for_each_n(out, channels * area, [&](Real& value) { value /= white; });
  }
}

template <typename Real>
void normalise(Real* values, std::int64_t count, Real mean, Real spread) {
  std::for_each_n(values, count, [=](Real& value) { value = (value - mean) / spread; });
}

template void Transform::apply(const PixelView<std::uint8_t>&, Augmentation, float*) const;
template void Transform::apply(const PixelView<std::uint8_t>&, Augmentation, double*) const;
template void Transform::apply(const PixelView<std::uint16_t>&, Augmentation, float*) const;
template void Transform::apply(const PixelView<std::uint16_t>&, Augmentation, double*) const;
template void Transform::apply(const PixelView<float>&, Augmentation, float*) const;
template void Transform::apply(const PixelView<double>&, Augmentation, double*) const;
template void normalise(float*, std::int64_t, float, float);
template void normalise(double*, std::int64_t, double, double);

}  // namespace allstep::trainer
