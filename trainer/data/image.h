#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "trainer/report/text.h"

namespace allstep::trainer {

/// Pixels in any layout. Steps are in elements, and may be negative.
template <typename Pixel>
struct PixelView {
  const Pixel* origin;
  std::int64_t channels, height, width;
  std::int64_t channel_step, row_step, column_step;
  double white = 1;  ///< The value that becomes 1.

  /// The picture as a viewer shows it, for an EXIF orientation from 1 to 8.
  PixelView upright(int orientation) const {
    PixelView view = *this;
    if (orientation >= 5) {
      std::swap(view.height, view.width);
      std::swap(view.row_step, view.column_step);
    }
    const int turn = (orientation - 1) % 4;
    if (turn == 1 || turn == 2) {
      view.origin += (view.width - 1) * view.column_step;
      view.column_step = -view.column_step;
    }
    if (turn >= 2) {
      view.origin += (view.height - 1) * view.row_step;
      view.row_step = -view.row_step;
    }
    return view;
  }
};

inline constexpr std::string_view kJpegMagic = "\xff\xd8";
inline constexpr std::string_view kPngMagic = "\x89PNG";

/// A decoded JPEG or PNG file: grey or RGB, interleaved, as stored.
struct Image {
  static constexpr std::int64_t kMaxPixels = std::int64_t{1} << 27;
  static constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 30;

  std::int64_t channels = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  int orientation = 1;
  std::vector<std::uint8_t> narrow;
  std::vector<std::uint16_t> wide;  ///< Used in place of `narrow`, for 16 bits a channel.

  std::int64_t upright_height() const { return orientation >= 5 ? width : height; }
  std::int64_t upright_width() const { return orientation >= 5 ? height : width; }
};

struct DecodeOptions {
  /// Leave out the pixels if the file has a sound header and a proper end.
  bool probe = false;
  /// A JPEG file may be decoded at a fraction of its size, down to this shorter side. 0: never.
  std::int64_t enough = 0;
};

/// Goes by the content, not the file's name. An InputError says what is wrong, but not with which
/// file. Alpha is dropped, as torchvision does.
Image decode_image(std::string_view file, const DecodeOptions& options = {});

/// Throws an InputError if this build has no image libraries.
void require_image_support();

}  // namespace allstep::trainer
