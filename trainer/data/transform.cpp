#include "trainer/data/transform.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>
#include <type_traits>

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

  std::int64_t size() const { return std::ssize(firsts_); }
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

/// Filters a picture one row of the result at a time: first down the columns, where a whole stored
/// row shares a weight and the loop vectorises, and then along the one line that this leaves.
template <typename Pixel, typename Real>
class Resampler {
 public:
  Resampler(const PixelView<Pixel>& picture, Filter<Real> rows, Filter<Real> columns)
      : picture_(picture),
        rows_(std::move(rows)),
        columns_(std::move(columns)),
        length_(columns_.end() - columns_.lowest()),
        line_(length_ * picture.channels + kLanes) {}

  /// Calls `store(x, channel, value)` for all of row `y`.
  template <typename Store>
  void make_row(std::int64_t y, const Store& store) {
    std::ranges::fill(line_, Real{0});
    for (std::int64_t at = rows_.first(y); const Real weight : rows_.weights(y))
      add_row(at++, weight);
    const std::int64_t channels = picture_.channels;
    // A constant lets the compiler unroll the loops over the channels of the usual pictures.
    if (channels == 3) return narrow(std::integral_constant<std::int64_t, 3>(), store);
    if (channels == 1) return narrow(std::integral_constant<std::int64_t, 1>(), store);
    narrow(channels, store);
  }

 private:
  /// So many channels of a pixel are summed at once. The line has room to read past its last one.
  static constexpr std::int64_t kLanes = 4;
  using Lanes [[gnu::vector_size(kLanes * sizeof(Real))]] = Real;

  void add_row(std::int64_t y, Real weight) {
    const auto [origin, channels, height, width, channel_step, row_step, column_step, white] =
        picture_;
    if (length_ == 0) return;
    const Pixel* row = origin + y * row_step + columns_.lowest() * column_step;
    Real* __restrict line = line_.data();
    if (column_step == channels && (channel_step == 1 || channels == 1)) {
      for (std::int64_t i = 0; i < length_ * channels; ++i) line[i] += weight * row[i];
      return;
    }
    for (std::int64_t c = 0; c < channels; ++c) {
      for (std::int64_t x = 0; x < length_; ++x) {
        line[x * channels + c] += weight * row[c * channel_step + x * column_step];
      }
    }
  }

  template <typename Count, typename Store>
  void narrow(Count channels, const Store& store) const {
    for (std::int64_t first = 0; first < channels; first += kLanes) {
      for (std::int64_t x = 0; x < columns_.size(); ++x) {
        Lanes sum{};
        std::int64_t at = (columns_.first(x) - columns_.lowest()) * channels + first;
        for (const Real weight : columns_.weights(x)) {
          Lanes pixel;
          std::memcpy(&pixel, &line_[at], sizeof pixel);
          sum += weight * pixel;
          at += channels;
        }
        for (std::int64_t lane = 0; lane < kLanes && first + lane < channels; ++lane) {
          store(x, first + lane, sum[lane]);
        }
      }
    }
  }

  PixelView<Pixel> picture_;
  Filter<Real> rows_;
  Filter<Real> columns_;
  std::int64_t length_;     ///< Of the line, in pixels.
  std::vector<Real> line_;  ///< With its channels interleaved.
};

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
  Resampler<Pixel, Real> resampler(
      picture, {picture.height, tall, crop_offset(tall, height, config_.padding, draw(0)), height},
      {picture.width, wide, crop_offset(wide, width, config_.padding, draw(1)), width});
  const bool flipped = config_.flip && seed && *draw(2) % 2 == 1;
  const auto white = static_cast<Real>(picture.white);

  for (std::int64_t y = 0; y < height; ++y) {
    Real* const row = out + y * width;
    if (channels == 1 && picture.channels >= 3) {
      std::fill_n(row, width, Real{0});
      resampler.make_row(y, [=](std::int64_t x, std::int64_t c, Real value) {
        constexpr std::array<Real, 3> kLuma{0.299, 0.587, 0.114};
        if (c < 3) row[x] += kLuma[c] * value;
      });
    } else {
      resampler.make_row(y, [=](std::int64_t x, std::int64_t c, Real value) {
        if (c < channels) row[c * area + x] = value;
      });
    }
    for (std::int64_t c = 0; c < channels; ++c) {
      Real* const plane = row + c * area;
      if (c > 0 && picture.channels < channels) {
        std::copy_n(row, width, plane);
        continue;
      }
      if (flipped) std::reverse(plane, plane + width);
      if (white != 1) std::for_each_n(plane, width, [=](Real& value) { value /= white; });
    }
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
