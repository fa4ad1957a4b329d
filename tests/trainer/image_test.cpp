// test_images.py compares pixels with Pillow's. These tests put the decoders under the sanitizers.
#include "trainer/data/image.h"

// jpeglib.h needs FILE.
#include <cstdio>

#include <jpeglib.h>
#include <png.h>

#include <atomic>
#include <barrier>
#include <chrono>
#include <thread>

#include "tests/trainer/fixtures.h"

namespace allstep::trainer {
namespace {

std::string png_file(unsigned width, unsigned height, unsigned format = PNG_FORMAT_RGB) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = format};
  const std::vector<std::uint16_t> pixels(PNG_IMAGE_SIZE(image), 0x8080);
  std::string file(4096, '\0');
  png_alloc_size_t size = file.size();
  png_image_write_to_memory(&image, file.data(), &size, 0, pixels.data(), 0, nullptr);
  return file.substr(0, size);
}

std::string jpeg_file(J_COLOR_SPACE space, int channels, bool progressive = false) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct info{.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&info);
  std::string file(4096, '\0');
  auto* start = reinterpret_cast<unsigned char*>(file.data());
  unsigned long size = file.size();
  jpeg_mem_dest(&info, &start, &size);
  info.image_width = 40;
  info.image_height = 24;
  info.input_components = channels;
  info.in_color_space = space;
  jpeg_set_defaults(&info);
  if (progressive) jpeg_simple_progression(&info);
  jpeg_start_compress(&info, TRUE);
  const std::string_view turned(
      "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0", 32);
  jpeg_write_marker(&info, JPEG_APP0 + 1, reinterpret_cast<const JOCTET*>(turned.data()),
                    turned.size());
  std::vector<JSAMPLE> row(160, 100);
  for (JSAMPROW rows = row.data(); info.next_scanline < 24;) jpeg_write_scanlines(&info, &rows, 1);
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  return file.substr(0, size);
}

TEST(Decoder, SurvivesDamagedFiles) {
  fuzz({png_file(5, 7), png_file(3, 3, PNG_FORMAT_LINEAR_Y_ALPHA), jpeg_file(JCS_RGB, 3, true),
        jpeg_file(JCS_CMYK, 4), jpeg_file(JCS_GRAYSCALE, 1)},
       2000, [](const std::string& file) {
         const Image image = decode_image(file, {.enough = 6});
         EXPECT_EQ(std::ssize(image.narrow) + std::ssize(image.wide),
                   image.channels * image.height * image.width);
       });
}

TEST(Decoder, AProbeFindsCutOffAndOversizedFiles) {
  for (const std::string& file : {png_file(5, 7), jpeg_file(JCS_RGB, 3)}) {
    EXPECT_TRUE(decode_image(file, {.probe = true}).narrow.empty());
    EXPECT_NO_THROW(decode_image(file + "a trailer", {.probe = true}));
    EXPECT_REFUSED(decode_image(file.substr(0, file.size() - 24), {.probe = true}), "damaged");
  }
  std::string huge = jpeg_file(JCS_RGB, 3);
  huge.replace(huge.find("\xff\xc0") + 5, 4, "\xf0\x01\xf0\x01");
  EXPECT_REFUSED(decode_image(huge, {.probe = true}),
                 "61441 x 61441 pixels; the limit is 134,217,728");
}

TEST(Decoder, FindsAPngsOrientationOnEitherSideOfItsPixels) {
  const std::string exif("eXIfMM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0", 30);
  std::string chunk = concat("size", exif, "csum");
  auto* bytes = reinterpret_cast<png_bytep>(chunk.data());
  png_save_uint_32(bytes, exif.size() - 4);
  png_save_uint_32(bytes + 4 + exif.size(), crc32(0, bytes + 4, exif.size()));
  for (const char* next : {"IDAT", "IEND"}) {
    std::string file = png_file(5, 7);
    file.insert(file.find(next) - 4, chunk);
    for (const bool probe : {false, true}) EXPECT_EQ(decode_image(file, {probe}).orientation, 6);
  }
}

class ImageFolder : public FolderTest {
 protected:
  Dataset open_images(const std::string& extra = "data.resize=8") {
    return open({"data.format=images", extra});
  }
};

TEST_F(ImageFolder, TakesClassesAndLeavesStrayFiles) {
  for (const char* name : {"train/1.PNG", "car/deep/2.png", "car/3.jpg"})
    write(name, png_file(5, 7));
  write("car/4.JPEG", jpeg_file(JCS_CMYK, 4));
  for (const char* name :
       {".DS_Store", "car/._3.jpg", "car/Thumbs.db", "__MACOSX/a.png", "notes/a.txt"})
    write(name, "stray");
  const Dataset data = open_images();
  EXPECT_EQ(data.signature.class_names, (std::vector<std::string>{"car", "train"}));
  ASSERT_EQ(data.train.size(), 4);
  EXPECT_EQ(data.train.source->name(2), "car/deep/2.png");
  std::vector<float> input(3 * 8 * 8);
  std::int64_t label = 0;
  for (int i = 0; i < 4; ++i) data.train.source->read(i, i, input.data(), &label);
  EXPECT_NEAR(input[100], 128.0 / 255, 1e-6);
  EXPECT_EQ(label, 1);
  EXPECT_REFUSED(open_images("data.flip=true"),
                 "4.JPEG is 24 x 40 pixels, but the first training image is 5 x 7");
}

TEST_F(ImageFolder, NamesOrCountsBadFilesAndUnknownClasses) {
  for (const char* name : {"train/cat/1.png", "train/dog/1.png", "val/dog/1.png"})
    write(name, png_file(5, 7));
  write("train/cat/0.webp", "RIFF");
  EXPECT_REFUSED(open_images(), "cat/0.webp: it is neither a JPEG nor a PNG file");
  const Dataset data = open_images("data.skip_bad_files=true");
  EXPECT_EQ((Shape{data.train.size(), data.validation.size(), std::ssize(data.skipped)}),
            (Shape{2, 1, 1}));
  write("test/dogs/1.png", png_file(5, 7));
  EXPECT_REFUSED(open_images("data.skip_bad_files=true"),
                 "is no class of the training data; the nearest is dog");
}

TEST_F(ImageFolder, CountsImagesInOtherFormats) {
  for (const char* name : {"a/2.pgm", "a/3.PGM", "b/2.jp2"}) write(name, "P5");
  EXPECT_REFUSED(open_images(), "leaving out 1 .jp2 file, 2 .pgm files");
  for (const char* name : {"a/1.png", "b/1.png"}) write(name, png_file(5, 7));
  const Dataset data = open_images();
  EXPECT_TRUE(data.warnings.at(0).starts_with("leaving out 1 .jp2 file, 2 .pgm files"));
  EXPECT_EQ(
      open_input({config_with({"data.format=images"})}, data.signature, folder, false).warnings,
      data.warnings);
}

TEST_F(ImageFolder, ReadsImagesWithoutAnExtensionAndCountsWhatItLeaves) {
  for (const char* name : {"a/1.png", "a/download", "b/2.png", "b/scan 1.2", "b/2.png.bak"})
    write(name, png_file(5, 7));
  write("b/photo", jpeg_file(JCS_RGB, 3));
  for (const char* name : {"README", "a/animation", "a/1.txt"}) write(name, "GIF89a");
  const Config config = config_with({"data.format=images", "data.resize=8"});
  const Dataset data = open_dataset({config});
  EXPECT_EQ(data.train.size(), 5);
  EXPECT_TRUE(data.warnings.at(0).starts_with("leaving out 1 file without an extension, 1 .bak"));
  EXPECT_EQ(open_dataset({.config = config, .first_rules = true}).train.size(), 2);
}

TEST_F(ImageFolder, ClassesWhoseNamesAreNotUtf8StayApartInTheModelsFile) {
  for (const char* name : {"d/caf\xe8/1.png", "d/caf\xe9/1.png", "new/caf\xe9/1.png"})
    write(name, png_file(5, 7));
  const Config config = config_with({"data.format=images", "data.path=" + (folder / "d").string()});
  const Signature saved =
      Signature::load(write("model.json", open_dataset({config}).signature.to_json()));
  EXPECT_EQ(saved.class_names, (std::vector<std::string>{"caf\\xe8", "caf\\xe9"}));
  EXPECT_EQ(open_input({config}, saved, folder / "new", true).test.source->label(0), 1);
}

TEST_F(ImageFolder, IsMeasuredByChannelAndNamesAFileThatChanges) {
  for (const char* name : {"a/1.png", "b/1.png"}) {
    const Path file = write(name, png_file(5, 7));
    std::filesystem::last_write_time(
        file, std::filesystem::last_write_time(file) - std::chrono::hours(1));
  }
  const Dataset data = open({"data.format=images", "data.resize=3", "data.mean=auto",
                             "data.std=auto", "data.class_weights=auto"});
  EXPECT_NEAR(data.signature.mean.at(2), 128.0 / 255, 1e-12);
  EXPECT_EQ(data.signature.std, (std::vector<double>{1, 1, 1}));
  EXPECT_EQ(data.signature.class_weights, (std::vector<double>{1, 1}));

  write("a/1.png", png_file(50, 70));
  std::filesystem::last_write_time(folder / "b/1.png", std::chrono::file_clock::now());
  std::vector<float> input(27);
  std::int64_t label = 0;
  EXPECT_REFUSED(data.train.source->read(0, {}, input.data(), &label), "a/1.png was changed");
  EXPECT_REFUSED(data.train.source->read(1, {}, input.data(), &label), "b/1.png was changed");
}

TEST_F(ImageFolder, IsListedOnceByAllRanksTogether) {
  constexpr int kClasses = 70;
  for (int label = 0; label < kClasses; ++label) write(concat(label, "/a.png"), png_file(2, 2));
  const Config config = config_with({"data.format=images"});
  const std::string alone = open_dataset({config}).fingerprint();
  for (const int ranks : {8, 64}) {
    std::vector<std::vector<std::string>> given(ranks);
    std::atomic<int> listed = 0;
    std::barrier meeting(ranks);
    const auto run = [&](int rank) {
      const auto pool = [&](const std::vector<std::string>& mine) {
        given[rank] = mine;
        for (const std::string& text : mine) {
          listed += static_cast<int>(text.size() - detail::replace_all(text, ".png", "png").size());
        }
        meeting.arrive_and_wait();
        std::vector<std::string> all;
        for (const auto& theirs : given) all.insert(all.end(), theirs.begin(), theirs.end());
        meeting.arrive_and_wait();
        return all;
      };
      EXPECT_EQ(open_dataset({config, {}, rank, ranks, pool}).fingerprint(), alone);
    };
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run, rank);
    threads.clear();
    EXPECT_EQ(listed, kClasses);
  }
}

TEST_F(ImageFolder, ACopyThatDiffersFromTheListedOneIsRefused) {
  for (const char* name : {"a/1.png", "b/1.png"}) write(name, png_file(5, 7));
  const Config config = config_with({"data.format=images", "data.skip_bad_files=true"});
  std::vector<std::string> first;
  const auto keep = [&](const std::vector<std::string>& mine) {
    if (first.empty()) first = mine;
    return mine;
  };
  open_dataset({config, {}, 0, 1, keep});
  write("b/1.png", png_file(50, 70));
  const auto second = [&](const std::vector<std::string>& /*mine*/) { return first; };
  EXPECT_REFUSED(open_dataset({config, {}, 1, 2, second}), "the ranks see different data");
}

}  // namespace
}  // namespace allstep::trainer
