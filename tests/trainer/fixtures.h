#pragma once

#include <gtest/gtest.h>
#include <zlib.h>

#include <cstdlib>
#include <cstring>
#include <random>

#include "trainer/config/config.h"
#include "trainer/data/dataset.h"
#include "trainer/report/files.h"

namespace allstep::trainer {

/// A test with a folder of its own.
class FolderTest : public testing::Test {
 protected:
  FolderTest() {
    std::string pattern = std::filesystem::temp_directory_path() / "allstep é test XXXXXX";
    folder = ::mkdtemp(pattern.data());
  }
  ~FolderTest() override { std::filesystem::remove_all(folder); }

  Path write(const Path& name, std::string_view content) const {
    make_folder((folder / name).parent_path());
    File file = open_to_append(folder / name);
    file.truncate(0);
    file.write(content);
    return folder / name;
  }

  /// An mlp on the arrays in the folder, with these overrides.
  Config config_with(const std::vector<std::string>& assignments = {}) const {
    Document document = Document::parse("model.name = 'mlp'\ndata = {format = 'npy', path = '.'}",
                                        folder / "job.toml");
    for (const std::string& assignment : assignments) document.set(assignment);
    return resolve(std::move(document), /*custom_task=*/false);
  }

  Dataset open(const std::vector<std::string>& assignments = {}) const {
    return open_dataset({config_with(assignments)});
  }

  Path folder;
};

template <typename Action>
testing::AssertionResult refused(const Action& action, std::string_view words) {
  try {
    action();
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "wanted: " << words << "\ngot: " << error.what();
  }
  return testing::AssertionFailure() << "accepted; wanted: " << words;
}

#define EXPECT_REFUSED(statement, words) EXPECT_TRUE(refused([&] { statement; }, words))

template <typename Number>
std::string raw(const std::vector<Number>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number)};
}

inline std::string npy_with_header(const std::string& header, const std::string& data = "") {
  return concat("\x93NUMPY\x01", '\0', static_cast<char>(header.size()),
                static_cast<char>(header.size() >> 8), header, data);
}

inline std::string npy(const std::string& type, const std::string& shape, const std::string& data) {
  return npy_with_header(
      "{'descr': '" + type + "', 'fortran_order': False, 'shape': (" + shape + "), }\n", data);
}

inline std::string idx(const std::vector<std::uint32_t>& shape, const std::string& data,
                       char type = 8) {
  std::string file{0, 0, type, static_cast<char>(shape.size())};
  for (const std::uint32_t size : shape) {
    for (int shift = 24; shift >= 0; shift -= 8) file += static_cast<char>(size >> shift);
  }
  return file + data;
}

inline std::string gzipped(std::string content) {
  z_stream stream{};
  deflateInit2(&stream, 1, Z_DEFLATED, 15 + 16, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, content.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(content.data());
  stream.avail_in = content.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

/// Gives `accept` many damaged copies of the seeds, which it must take or refuse with an
/// InputError. ALLSTEP_FUZZ_SCALE multiplies their number.
inline void fuzz(const std::vector<std::string>& seeds, int rounds,
                 const std::function<void(const std::string&)>& accept) {
  const std::vector<std::string> pieces{"-1",
                                        "99999999999999999999",
                                        "4294967296",
                                        "\xff\xff\xff\xff",
                                        std::string(4, '\0'),
                                        "(",
                                        ")",
                                        ",",
                                        "'",
                                        "[",
                                        "=",
                                        "True",
                                        "f2",
                                        ">",
                                        "0",
                                        "\n"};
  const char* scale = std::getenv("ALLSTEP_FUZZ_SCALE");
  rounds *= scale ? std::stoi(scale) : 1;
  std::mt19937 random(rounds);
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string bytes = seeds[random() % seeds.size()];
    for (auto edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
      const std::size_t at = random() % bytes.size();
      const std::string& piece = pieces[random() % pieces.size()];
      switch (random() % 6) {
        case 0:
          bytes.resize(at);
          break;
        case 1:
          bytes.erase(at, 1 + random() % 4);
          break;
        case 2:
          bytes.insert(at, piece);
          break;
        case 3:
          bytes.replace(at, piece.size(), piece);
          break;
        default:
          bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8));
      }
    }
    try {
      accept(bytes);
      ++accepted;
    } catch (const InputError&) {
      continue;
    }
  }
  // Both outcomes must be common, or the damage never got past the first check.
  EXPECT_GT(accepted, rounds / 200);
  EXPECT_LT(accepted, rounds * 9 / 10);
}

}  // namespace allstep::trainer
