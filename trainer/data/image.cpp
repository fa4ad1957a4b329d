#include "trainer/data/image.h"

// jpeglib.h needs FILE.
#include <cstdio>

#include <jerror.h>
#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csetjmp>
#include <memory>

namespace allstep::trainer {
namespace {

constexpr std::string_view kExifMagic{"Exif\0\0", 6};

int exif_orientation(std::string_view segment) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(reinterpret_cast<const unsigned char*>(segment.data()),
                              segment.size()),
      exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

/// libpng reaches a chunk behind the pixels only by decoding them, which a probe does not.
int png_orientation(std::string_view file) {
  constexpr std::size_t kSignature = 8;
  constexpr std::size_t kFrame = 12;  // A chunk's length, type and checksum.
  for (std::size_t at = kSignature; at + kFrame <= file.size();) {
    const std::size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(&file[at]));
    const std::string_view type = file.substr(at + 4, 4);
    if (type == "IEND") break;
    if (type == "eXIf") return exif_orientation(concat(kExifMagic, file.substr(at + 8, length)));
    at += kFrame + length;
  }
  return 1;
}

void check_size(std::int64_t width, std::int64_t height) {
  if (width * height > Image::kMaxPixels) {
    refuse("it has ", width, " x ", height, " pixels; the limit is ",
           grouped_number(Image::kMaxPixels));
  }
}

// Both libraries report errors by longjmp(). So each decoder keeps all that needs a destructor in
// its members, and none on the stack between setjmp() and the library.

class JpegDecoder {
 public:
  JpegDecoder() {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = [](j_common_ptr info, int level) {
      // libjpeg paints over lost data and calls it a warning. Its other warnings do no harm.
      const int code = info->err->msg_code;
      const bool lost = code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                        code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC;
      if (level < 0 && lost) fail(info);
    };
    // Each scan of a progressive file is a pass over the whole image.
    progress_.progress_monitor = [](j_common_ptr info) {
      if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMaxScans) return;
      info->err->msg_code = JERR_BAD_SCAN_SCRIPT;
      info->err->msg_parm.i[0] = kMaxScans;
      fail(info);
    };
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&info_); }

  Image decode(std::string_view file, const DecodeOptions& options) {
    if (setjmp(jump_) != 0) refuse("it is a damaged JPEG file (", message_.data(), ")");
    read_header(file);
    if (!options.probe || !file.ends_with("\xff\xd9")) read_pixels(options.enough);
    return std::move(image_);
  }

 private:
  static constexpr int kMaxScans = 500;

  [[noreturn]] static void fail(j_common_ptr info) {
    auto* self = static_cast<JpegDecoder*>(info->client_data);
    info->err->format_message(info, self->message_.data());
    std::longjmp(self->jump_, 1);
  }

  void read_header(std::string_view file) {
    jpeg_create_decompress(&info_);
    info_.progress = &progress_;
    jpeg_mem_src(&info_, reinterpret_cast<const unsigned char*>(file.data()), file.size());
    jpeg_save_markers(&info_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&info_, TRUE);
    check_size(info_.image_width, info_.image_height);
    image_ = {info_.num_components == 1 ? 1 : 3, info_.image_height, info_.image_width};
    for (jpeg_saved_marker_ptr marker = info_.marker_list; marker; marker = marker->next) {
      const std::string_view segment(reinterpret_cast<const char*>(marker->data),
                                     marker->data_length);
      if (!segment.starts_with(kExifMagic)) continue;
      image_.orientation = exif_orientation(segment);
      break;
    }
  }

  void read_pixels(std::int64_t enough) {
    const bool inks = info_.num_components == 4;
    info_.out_color_space = inks ? JCS_CMYK : image_.channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
    const std::int64_t shorter = std::min(image_.height, image_.width);
    while (enough > 0 && info_.scale_denom < 8 && shorter / (2 * info_.scale_denom) >= enough) {
      info_.scale_denom *= 2;
    }
    jpeg_start_decompress(&info_);
    image_.height = info_.output_height;
    image_.width = info_.output_width;
    const std::int64_t row_bytes = image_.width * info_.output_components;
    image_.narrow.resize(image_.height * row_bytes);
    while (info_.output_scanline < info_.output_height) {
      JSAMPROW row = &image_.narrow[info_.output_scanline * row_bytes];
      jpeg_read_scanlines(&info_, &row, 1);
    }
    if (inks) inks_to_rgb();
  }

  void inks_to_rgb() {
    // Adobe's programs, and so nearly all files, store how much of the paper shows.
    const int invert = info_.saw_Adobe_marker ? 0 : 255;
    std::vector<std::uint8_t>& pixels = image_.narrow;
    for (std::size_t i = 0; i < pixels.size() / 4; ++i) {
      const int paper = pixels[4 * i + 3] ^ invert;
      for (int c = 0; c < 3; ++c)
        pixels[3 * i + c] = ((pixels[4 * i + c] ^ invert) * paper + 127) / 255;
    }
    pixels.resize(pixels.size() / 4 * 3);
  }

  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf jump_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
  Image image_;
};

class PngDecoder {
 public:
  PngDecoder()
      : png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail,
                                    [](png_structp, const char*) {})),
        info_(png_create_info_struct(png_)) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Image decode(std::string_view file, const DecodeOptions& options) {
    if (!info_) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png_)) != 0) refuse("it is a damaged PNG file (", message_, ")");
    read_header(file);
    if (!options.probe || !file.ends_with("IEND\xae\x42\x60\x82")) read_pixels();
    image_.orientation = png_orientation(file);
    return std::move(image_);
  }

 private:
  [[noreturn]] static void fail(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->message_ = message;
    png_longjmp(png, 1);
  }

  void read_header(std::string_view file) {
    rest_ = file;
    png_set_read_fn(png_, &rest_, [](png_structp png, png_bytep out, std::size_t count) {
      auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
      if (count > rest.size()) png_error(png, "cut off");
      std::copy_n(rest.begin(), count, out);
      rest.remove_prefix(count);
    });
    png_read_info(png_, info_);
    const bool colour = (png_get_color_type(png_, info_) & PNG_COLOR_MASK_COLOR) != 0;
    image_ = {colour ? 3 : 1, png_get_image_height(png_, info_), png_get_image_width(png_, info_)};
    check_size(image_.width, image_.height);
  }

  void read_pixels() {
    const bool wide = png_get_bit_depth(png_, info_) == 16;
    png_set_expand(png_);
    png_set_strip_alpha(png_);
    if (wide && std::endian::native == std::endian::little) png_set_swap(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const std::int64_t values = image_.height * image_.width * image_.channels;
    wide ? image_.wide.resize(values) : image_.narrow.resize(values);
    auto* rows = wide ? reinterpret_cast<png_bytep>(image_.wide.data()) : image_.narrow.data();
    for (std::int64_t row = 0; row < passes * image_.height; ++row) {
      png_read_row(png_, rows + row % image_.height * png_get_rowbytes(png_, info_), nullptr);
    }
  }

  std::string message_;
  png_structp png_;
  png_infop info_;
  std::string_view rest_;
  Image image_;
};

}  // namespace

void require_image_support() {}

Image decode_image(std::string_view file, const DecodeOptions& options) {
  if (std::ssize(file) > Image::kMaxFileBytes) refuse("it is larger than 1 GiB");
  if (file.starts_with(kJpegMagic)) return JpegDecoder().decode(file, options);
  if (file.starts_with(kPngMagic)) return PngDecoder().decode(file, options);
  refuse(file.empty() ? "it is empty" : "it is neither a JPEG nor a PNG file");
}

}  // namespace allstep::trainer
