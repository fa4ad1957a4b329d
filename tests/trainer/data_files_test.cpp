// Archives, weights in shards, and files that change or are not what their names say.
#include <chrono>
#include <csignal>
#include <thread>

#include "tests/trainer/fixtures.h"
#include "tests/trainer/zip.h"
#include "trainer/data/npz.h"
#include "trainer/data/weight_files.h"

namespace allstep::trainer {
namespace {

class Archives : public FolderTest {
 protected:
  static std::string inputs(int rows) {
    return npy("|u1", concat(rows, ", 2"), std::string(2 * rows, '\x33'));
  }
  static std::string labels(int rows) {
    return npy("|u1", concat(rows, ","), std::string(rows, 1));
  }

  /// The sizes of the three parts.
  Shape sizes_of(const Path& path) const {
    const Dataset data = open({"data.path=" + (folder / path).string()});
    std::vector<double> input(2);
    std::int64_t label = 0;
    data.train.source->read(0, {}, input.data(), &label);
    EXPECT_EQ(input[1], 0.2);
    EXPECT_EQ(label, 1);
    return {data.train.size(), data.validation.size(), data.test.size()};
  }

  std::int64_t size_as_input(const Path& path, bool labelled) const {
    return open_input({config_with()}, {{2}, 2}, folder / path, labelled).test.size();
  }
};

TEST_F(Archives, OneFileHoldsAllParts) {
  for (const int way : {0, 1, 2, 3}) {
    write("keras/mnist.npz", npz({{"x_test", inputs(2)},
                                  {"x_train", inputs(5)},
                                  {"y_train", labels(5)},
                                  {"y_test", labels(2)}},
                                 way % 2 == 1, way >= 2));
    EXPECT_EQ(sizes_of("keras/mnist.npz"), (Shape{5, 0, 2}));
  }
  EXPECT_EQ(sizes_of("keras"), (Shape{5, 0, 2}));
  EXPECT_EQ(size_as_input("keras/mnist.npz", true), 2);
  write("med.npz", npz({{"train_images", inputs(4)},
                        {"train_labels", labels(4)},
                        {"valX", inputs(3)},
                        {"valY", labels(3)}}));
  EXPECT_EQ(sizes_of("med.npz"), (Shape{4, 3, 0}));
  write("iris.npz", npz({{"data", inputs(3)}, {"target", labels(3)}, {"target_names", "text"}}));
  EXPECT_EQ(sizes_of("iris.npz"), (Shape{3, 0, 0}));
  write("new.npz", npz({{"arr_0", inputs(7)}}));
  EXPECT_EQ(size_as_input("new.npz", false), 7);
}

TEST_F(Archives, AStoredMemberIsReadInPlace) {
  for (const bool zip64 : {false, true}) {
    const Bytes file = Bytes::map(
        write("a.npz", npz({{"y", labels(9)}, {"x", inputs(100000)}}, /*deflated=*/false, zip64)));
    const std::string_view member = Npz("a.npz", file).open("x", "").file().view();
    EXPECT_EQ(member.data() - file.view().data(), file.view().rfind("\x93NUMPY"));
  }
}

TEST_F(Archives, TheNamesOfFilesTellWhatTheyHold) {
  for (const auto& [part, rows] : {std::pair("train", 5), {"test", 2}}) {
    write(concat("k49/k49-", part, "-imgs.npz"), npz({{"arr_0", inputs(rows)}}, true));
    write(concat("k49/k49-", part, "-labels.npz"), npz({{"arr_0", labels(rows)}}, true));
    write(concat("pairs/", part, ".npz"), npz({{"arr_0", inputs(rows)}, {"arr_1", labels(rows)}}));
    write(concat("plain/X_", part, ".npy"), inputs(rows));
    write(concat("plain/y_", part, ".npy"), labels(rows));
  }
  for (const char* path : {"k49", "pairs", "plain"}) {
    EXPECT_EQ(sizes_of(path), (Shape{5, 0, 2}));
    EXPECT_EQ(size_as_input(path, true), 2);
  }
  for (const char* path : {"k49/k49-train-imgs.npz", "pairs/train.npz", "plain/X_train.npy"}) {
    EXPECT_EQ(size_as_input(path, true), 5);
    EXPECT_EQ(size_as_input(path, false), 5);
  }
  write("k49/kmnist-train-imgs.npz", npz({{"arr_0", inputs(1)}}));
  EXPECT_REFUSED(sizes_of("k49"), "keep one data set");
}

TEST_F(Archives, SayWhatIsWrong) {
  const auto open_file = [&](const std::string& content) { sizes_of(write("a.npz", content)); };
  EXPECT_REFUSED(open_file(npz({{"a", inputs(2)}, {"b", labels(2)}})),
                 R"(has a.npz["a"], a.npz["b"], but no name tells)");
  EXPECT_REFUSED(open_file(npz({{"x_train", inputs(2)}, {"b", labels(2)}})), "has no targets");
  EXPECT_REFUSED(open_file(npz({{"x", npy("|O", "1,", "")}, {"y", labels(1)}})),
                 R"(a.npz["x"] holds pickled)");
  for (const bool deflated : {false, true}) {
    std::string file = npz({{"x", inputs(2)}, {"y", labels(2)}}, deflated);
    EXPECT_REFUSED(open_file(file.substr(0, file.size() - 30)), "a.npz is cut off");
    file[file.find("PK\3\4", 1) - 3] ^= 1;
    EXPECT_REFUSED(open_file(file), "a.npz is cut off or damaged");
  }
  EXPECT_REFUSED(open_file("version https://git-lfs.github.com/spec/v1"), "is a Git LFS pointer");
  EXPECT_REFUSED(open_file("\n<!DOCTYPE html>"), "is not a .npz file: it is a web page");
  EXPECT_REFUSED(open_file("\x80\x04\x95}."), "it is a pickle");
}

class ChangingFile : public FolderTest {
 protected:
  /// It looks old, since a write within the clock's tick would leave its time as it is.
  Path write_old(const Path& name, const std::string& content) const {
    Path file = write(name, content);
    std::filesystem::last_write_time(
        file, std::filesystem::last_write_time(file) - std::chrono::hours(1));
    return file;
  }

  static std::string filled(char value) {
    return npy("|u1", "200000,", std::string(200000, value));
  }

  static double last_of(const Array& array) {
    double value = 0;
    array.read(array.rows() - 1, 1, &value);
    return value;
  }
};

TEST_F(ChangingFile, IsNamedIfItIsCutOffOrRewritten) {
  const Path file = write_old("a.npy", filled(1));
  const Array cut = parse_npy("a.npy", Bytes::map(file));
  EXPECT_EQ(last_of(cut), 1);
  std::filesystem::resize_file(file, 100);
  // Under another name, only the failed read can tell.
  std::filesystem::rename(file, folder / "b.npy");
  EXPECT_REFUSED(last_of(cut), "a.npy was changed, cut off or lost");

  const Array rewritten = parse_npy("a.npy", Bytes::map(write_old("a.npy", filled(1))));
  EXPECT_EQ(last_of(rewritten), 1);
  write("a.npy", filled(2));
  const auto read_until_the_next_look = [&] {
    for (int i = 0; i < 2000; ++i) {
      last_of(rewritten);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  };
  EXPECT_REFUSED(read_until_the_next_look(), "a.npy was changed");
}

TEST_F(ChangingFile, OfTextIsNamedToo) {
  const Path file = write_old("a.txt", std::string(200000, 'a'));
  const Dataset data = open({"model.name=gpt", "data.format=text"});
  write("a.txt", "short");
  std::vector<std::int64_t> tokens(128);
  EXPECT_REFUSED(data.train.source->read(1000, {}, tokens.data(), tokens.data()),
                 file.filename().string() + " was changed");
}

TEST_F(ChangingFile, OnlyWarnsIfTheJobKeepsWhatItHeld) {
  const Array replaced = parse_npy("a.npy", Bytes::map(write_old("a.npy", filled(1))));
  const Array small = parse_npy("c.npy", Bytes::map(write_old("c.npy", npy("|u1", "1,", "\1"))));
  write_file(folder / "a.npy", filled(2));
  write("c.npy", "");
  testing::internal::CaptureStderr();
  EXPECT_EQ(last_of(replaced) + last_of(small) + last_of(replaced), 3);
  const detail::Words lines = detail::split(testing::internal::GetCapturedStderr(), "\n");
  ASSERT_EQ(lines.size(), 2U);
  EXPECT_TRUE(detail::contains(join(lines), "a.npy has changed"));
  EXPECT_TRUE(detail::contains(join(lines), "c.npy has changed"));
}

TEST_F(ChangingFile, LeavesOtherBusErrorsFatal) {
  const Bytes guarded = Bytes::map(write("a.npy", filled(1)));
  const detail::MappedFile other(write("b.npy", filled(1)));
  std::filesystem::resize_file(folder / "b.npy", 0);
  EXPECT_DEATH(static_cast<void>(*static_cast<volatile char*>(other.data())), "");
  EXPECT_DEATH(std::raise(SIGBUS), "");
}

// Checkpoints hold these, so they must stay as earlier releases computed them.
using Fingerprints = FolderTest;

TEST_F(Fingerprints, StayAsTheyWere) {
  write("arrays/train_x.npy", npy("|u1", "2, 2", "abcd"));
  write("arrays/train_y.npy", npy("|u1", "2,", "\1\2"));
  write("text/a.txt", "some text");
  write("text/b.py", "more");
  write("ids/train.npy", npy("|u1", "4,", "abcd"));
  const auto of = [&](const std::string& name, const std::string& format) {
    return open({"data.path=" + (folder / name).string(), "data.format=" + format,
                 format == "text" ? "model.name=gpt" : "data.mean=0.5"})
        .fingerprint();
  };
  EXPECT_EQ(of("arrays", "npy"), "2 samples (checksum f7edb52b33c1de5a)");
  EXPECT_EQ(of("text", "text"), "1 sample (checksum 6f720ad2a056b28b)");
  EXPECT_EQ(of("ids", "text"), "1 sample (checksum 55fff5744a965627)");
}

class Hub : public FolderTest {
 protected:
  Path write_index(const std::string& map) const {
    return write("model.safetensors.index.json",
                 R"({"metadata": {}, "weight_map": {)" + map + "}}");
  }
};

TEST_F(Hub, ShardsMustBeThereAndFitTheirIndex) {
  const Path first = write("model-00001-of-00002.safetensors", "first");
  EXPECT_REFUSED(WeightFiles{folder}, "but not their model.safetensors.index.json");
  EXPECT_REFUSED(WeightFiles{first}, "is only one shard");
  const Path index = write_index(R"("a": "model-00001-of-00002.safetensors",
      "c": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors")");
  EXPECT_REFUSED(WeightFiles{folder}, "2 shards, but model-00002-of-00002.safetensors is missing");
  const Path second = write("model-00002-of-00002.safetensors", "second");

  const WeightFiles found(folder);
  EXPECT_EQ(found.files(), (std::vector{first, second}));
  EXPECT_NO_THROW(found.check_names(first, {"a", "c"}));
  EXPECT_REFUSED(found.check_names(first, {"c"}), "00001-of-00002.safetensors lacks a");
  EXPECT_REFUSED(found.check_names(first, {"a", "b", "c"}), "has b, which");
  const std::uint64_t before = found.fingerprint();
  EXPECT_EQ(WeightFiles(index).fingerprint(), before);
  write(second, "another");
  EXPECT_NE(WeightFiles(index).fingerprint(), before);

  write("model.safetensors", "whole");
  EXPECT_EQ(WeightFiles(folder).fingerprint(), fingerprint("whole"));
}

TEST_F(Hub, SaysWhatAPathHoldsInstead) {
  write("pytorch_model.bin", "");
  EXPECT_REFUSED(WeightFiles{folder}, "only as a pickle, pytorch_model.bin");
  EXPECT_REFUSED(WeightFiles{write_index(R"("a": "pytorch_model.bin")")}, "save_pretrained()");
  EXPECT_REFUSED(WeightFiles{write_index(R"("a": "../a.safetensors")")}, "no file of its folder");
  EXPECT_REFUSED(WeightFiles{write_index(R"("a": 3)")}, "is damaged");
  EXPECT_REFUSED(WeightFiles{write_index(R"("a)")}, "is cut off or damaged");
  EXPECT_REFUSED(WeightFiles{write("config.json", "{}")}, R"(has no "weight_map")");
  EXPECT_REFUSED(WeightFiles{write("a.json", "<html>")}, "it is a web page");
  EXPECT_REFUSED(WeightFiles{write("a.json", "version https://git-lfs.github.com")}, "Git LFS");
}

}  // namespace
}  // namespace allstep::trainer
