#include "tests/trainer/fixtures.h"
#include "tests/trainer/zip.h"
#include "trainer/config/render.h"
#include "trainer/data/npz.h"

namespace allstep::trainer {
namespace {

using Fuzz = FolderTest;

void read_all(const Array& array) {
  if (array.rows() == 0 || array.row_size() == 0) return;
  std::vector<double> values(array.rows() * array.row_size());
  array.read(0, array.rows(), values.data());
  array.read_scaled(array.rows() - 1, values.data());
}

TEST_F(Fuzz, Npy) {
  fuzz({npy("<f4", "2, 3", std::string(24, 'a')), npy("|u1", "8,", "abcdefgh"),
        npy("<f2", "0, 3", ""),
        npy_with_header("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3, 2)}",
                        std::string(24, 'a'))},
       20000, [](const std::string& bytes) { read_all(parse_npy("file", Bytes(bytes))); });
}

TEST_F(Fuzz, Idx) {
  fuzz({idx({2, 2, 3}, std::string(12, 'a')), idx({4}, std::string(16, 'b'), 0x0d),
        idx({1, 2}, std::string(16, 'c'), 0x0e)},
       20000, [](const std::string& bytes) { read_all(parse_idx("file", Bytes(bytes))); });
}

TEST_F(Fuzz, CompressedIdx) {
  const std::string plain = idx({2, 2, 3}, "abcdefghijkl");
  fuzz({plain}, 300,
       [&](const std::string& bytes) { read_all(open_idx(write("a.gz", gzipped(bytes)), "")); });
  fuzz({gzipped(plain)}, 300,
       [&](const std::string& bytes) { read_all(open_idx(write("a.gz", bytes), "")); });
}

TEST_F(Fuzz, Npz) {
  const std::string array = npy("|u1", "8,", "abcdefgh");
  fuzz({npz({{"x", array}, {"y", array}}), npz({{"x", array}}, true),
        npz({{"x", array}}, true, true)},
       10000, [](const std::string& bytes) {
         const Npz archive("file", Bytes(bytes));
         for (const std::string& key : archive.keys()) read_all(archive.open(key, ""));
       });
}

TEST_F(Fuzz, Config) {
  fuzz({render_resolved(config_with()), render_template("text", "job.toml", {})}, 1000,
       [](const std::string& text) {
         const std::string once =
             render_resolved(resolve(Document::parse(text, "job.toml"), false));
         EXPECT_EQ(render_resolved(resolve(Document::parse(once, "job.toml"), false)), once);
       });
}

}  // namespace
}  // namespace allstep::trainer
