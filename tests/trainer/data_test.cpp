#include <algorithm>
#include <atomic>
#include <barrier>
#include <cmath>
#include <numeric>
#include <set>
#include <thread>

#include "tests/trainer/fixtures.h"
#include "trainer/data/prefetcher.h"

namespace allstep::trainer {
namespace {

using Doubles = std::vector<double>;
using Ids = std::vector<std::int64_t>;

Doubles values_of(const Array& array) {
  Doubles values(array.rows() * array.row_size());
  array.read(0, array.rows(), values.data());
  return values;
}

Doubles values_of_npy(const std::string& file) {
  return values_of(parse_npy("a.npy", Bytes(file)));
}

TEST(Npy, ReadsEveryKindOfNumber) {
  EXPECT_EQ(values_of_npy(npy(">i2", "2,", "\xff\xfe\x01\x02")), (Doubles{-2, 258}));
  EXPECT_EQ(values_of_npy(npy("<u8", "1L, 1L", raw<std::uint64_t>({1ULL << 63}))), Doubles{0x1p63});
  EXPECT_EQ(values_of_npy(npy("<f2", "3,", raw<std::uint16_t>({0xc100, 0x0001, 0x7c00}))),
            (Doubles{-2.5, 0x1p-24, INFINITY}));
  EXPECT_EQ(
      values_of_npy(npy_with_header("{'shape': (2, 2, 2), 'fortran_order': True, 'descr': '|i1'}",
                                    raw<char>({0, 4, 2, 6, 1, 5, 3, 7}))),
      (Doubles{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST(Npy, SaysWhatIsWrong) {
  EXPECT_REFUSED(values_of_npy(npy("<f4", "3,", "12345678")), "a.npy is cut off");
  EXPECT_REFUSED(values_of_npy(npy("<f4", "1,", "12345678")), "more than one array");
  EXPECT_REFUSED(values_of_npy(npy("<f4", "4294967296, 4294967296", "")), "is damaged");
  EXPECT_REFUSED(values_of_npy(npy("<f4", "", "1234")), "a single number");
  EXPECT_REFUSED(values_of_npy(npy("|O", "1,", "")), "pickled");
  EXPECT_REFUSED(values_of_npy(npy("<U3", "1,", "")), "holds text");
  EXPECT_REFUSED(values_of_npy(npy("<c8", "1,", "")), "complex");
  EXPECT_REFUSED(values_of_npy("PK\x03\x04"), ".npz");
  EXPECT_REFUSED(values_of_npy("1,2,3\n4,5,6\n7,8,9"), "is not a .npy file");
  EXPECT_REFUSED(values_of_npy(concat("\x93NUMPY\x02", '\0', "\xff\xff\xff\xff")),
                 "the limit is 65,536");
}

using Idx = FolderTest;

TEST_F(Idx, RefusesStreamsThatDoNotFitTheirHeader) {
  const std::string packed = gzipped(idx({3}, "abc"));
  EXPECT_EQ(values_of(open_idx(write("a.gz", packed), "")), (Doubles{97, 98, 99}));
  EXPECT_REFUSED(open_idx(write("a.gz", packed.substr(0, packed.size() - 5)), ""), "is cut off");
  EXPECT_REFUSED(open_idx(write("a.gz", gzipped(idx({1 << 30, 1 << 10}, "abc"))), ""),
                 "is cut off");
  EXPECT_REFUSED(open_idx(write("a.gz", gzipped(idx({3}, std::string(3 << 20, 0)))), ""),
                 "holds more");
  EXPECT_REFUSED(open_idx(write("a", "<html>"), ""), "is not an IDX file: it is a web page");
}

TEST_F(Idx, UnpacksALargeFileOnceAndCleansUp) {
  std::string noise(1200000, 0);
  std::ranges::generate(noise, std::minstd_rand(1));
  const Path file = write("a.gz", gzipped(idx({1200, 1000}, noise)));
  const Path mine = write("unpacked/notes.txt", "mine");
  const std::uint64_t in_memory = open_idx(file, "").fingerprint();
  EXPECT_EQ(open_idx(file, folder / "unpacked").fingerprint(), in_memory);
  EXPECT_EQ(open_idx(file, folder / "unpacked").fingerprint(), in_memory);
  EXPECT_EQ(list_files(folder / "unpacked").size(), 3U);
  noise[600000] ^= 1;
  EXPECT_NE(
      open_idx(write("a.gz", gzipped(idx({1200, 1000}, noise))), folder / "unpacked").fingerprint(),
      in_memory);
  remove_unpacked(folder / "unpacked");
  EXPECT_EQ(list_files(folder / "unpacked"), std::vector<Path>{mine});
}

TEST_F(Idx, FindsItsFilesPlainOrCompressed) {
  write("train-images.idx3-ubyte", idx({2, 1, 2}, "\x33\x33\xff\xff"));
  write("train-labels.idx1-ubyte.gz", gzipped(idx({2}, std::string{1, 0})));
  const Dataset data = open({"data.format=idx"});
  Doubles input(2);
  std::int64_t label = 0;
  data.train.source->read(0, {}, input.data(), &label);
  EXPECT_EQ(input, (Doubles{0.2, 0.2}));
  EXPECT_EQ(label, 1);
  write("t10k-images-idx3-ubyte", idx({1, 1, 2}, "ab"));
  EXPECT_REFUSED(open({"data.format=idx"}), "t10k-labels-idx1-ubyte: No such file");
}

TEST_F(Idx, TakesTheFirstColumnOfQmnistsLabels) {
  std::string labels(2 * 8 * 4, '\1');
  labels.replace(0, 4, std::string{0, 0, 0, 2}).replace(32, 4, std::string{0, 0, 0, 1});
  write("qmnist-train-images-idx3-ubyte.gz", gzipped(idx({2, 1, 1}, "ab")));
  write("qmnist-train-labels-idx2-int.gz", gzipped(idx({2, 8}, labels, 0x0c)));
  const Dataset data = open({"data.format=idx"});
  EXPECT_EQ((Ids{data.signature.outputs, data.train.source->label(0), data.train.source->label(1)}),
            (Ids{3, 2, 1}));
}

class Arrays : public FolderTest {
 protected:
  Arrays() {
    write("train_x.npy", npy("<f8", "3, 2", raw<double>({1, 2, 3, 4, 5, 6})));
    write_labels("train_y.npy", {0, 2, 1});
  }

  void write_labels(const Path& name, const Doubles& labels) {
    write(name, npy("<f8", concat(labels.size(), ", 1"), raw(labels)));
  }

  Doubles first_input(const std::vector<std::string>& assignments, Augmentation seed = {}) {
    const Dataset data = open(assignments);
    Doubles input(count_elements(data.signature.input));
    std::int64_t label = 0;
    data.train.source->read(0, seed, input.data(), &label);
    return input;
  }
};

TEST_F(Arrays, NameTheSampleOfABadLabel) {
  EXPECT_EQ(open().signature.outputs, 3);
  EXPECT_REFUSED(open({"data.classes=2"}),
                 "train_y.npy: sample 1 has the label 2, but labels go from 0 to 1");
  write("test_x.npy", npy("<f8", "1, 2", raw<double>({1, 2})));
  write_labels("test_y.npy", {3});
  EXPECT_REFUSED(open(), "test_y.npy: sample 0 has the label 3");
  for (const double bad : {-1.0, 0.5, 1e9, static_cast<double>(NAN)}) {
    write_labels("train_y.npy", {0, 1, bad});
    EXPECT_REFUSED(open(), "train_y.npy: sample 2 has the label");
  }
}

TEST_F(Arrays, MustFitEachOtherAndTheModel) {
  EXPECT_REFUSED(open({"model.name=cnn"}), "need images");
  EXPECT_REFUSED(open({"data.mean=1,2,3"}), "data.mean has 3 values, but the input has 2 features");
  EXPECT_REFUSED(open({"data.path=" + (folder / "absent").string()}), "does not exist");
  EXPECT_REFUSED(open({"data.validation=0.01"}), "leaves none for validation");
  write_labels("test_y.npy", {0});
  EXPECT_REFUSED(open(), "has no test_x.npy");
  write("test_x.npy", npy("<f8", "1, 1", raw<double>({1})));
  EXPECT_REFUSED(open(), "has samples of the shape [1], but the model takes [2]");
  write("test_x.npy", npy("<f8", "1, 2", raw<double>({1, INFINITY})));
  EXPECT_REFUSED(open(), "test_x.npy: sample 0 holds inf at position 1");
  write_labels("train_y.npy", {0, 1});
  EXPECT_REFUSED(open(), "has 3 samples, but");
  write("train_y.npy", npy("|u1", "3, 2", "abcdef"));
  EXPECT_REFUSED(open(), "one-hot");
}

TEST_F(Arrays, ValidationTakesASeededPartOfTheTrainingData) {
  write("train_x.npy", npy("|u1", "200, 1", std::string(200, 1)));
  write_labels("train_y.npy", Doubles(200));
  const Dataset data = open({"data.validation=0.25"});
  EXPECT_EQ(data.validation.size(), 50);
  Ids all;
  std::ranges::merge(*data.train.rows, *data.validation.rows, std::back_inserter(all));
  Ids expected(200);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(all, expected);
  EXPECT_EQ(open({"data.validation=0.25"}).validation.rows, data.validation.rows);
  EXPECT_NE(open({"data.validation=0.25", "train.seed=1"}).validation.rows, data.validation.rows);
}

TEST_F(Arrays, ClassWeightsAreGivenOrEvenOutTheTrainingSplit) {
  EXPECT_TRUE(open().signature.class_weights.empty());
  EXPECT_EQ(open({"data.class_weights=1,2,0"}).signature.class_weights, (Doubles{1, 2, 0}));
  EXPECT_REFUSED(open({"data.class_weights=1,2"}), "has 2 values, but the data has 3 classes");
  EXPECT_REFUSED(open({"data.class_weights=0,0,0"}), "every training sample the weight 0");

  Doubles labels(40);
  std::fill_n(labels.begin(), 10, 2);
  write("train_x.npy", npy("|u1", "40, 1", std::string(40, 1)));
  write_labels("train_y.npy", labels);
  const Dataset data = open({"data.class_weights=auto", "data.validation=0.25"});
  const double rare = std::ranges::count_if(*data.train.rows, [](auto row) { return row < 10; });
  EXPECT_EQ(data.signature.class_weights, (Doubles{15 / (30 - rare), 1, 15 / rare}));
  EXPECT_EQ(Signature::load(write("model.json", data.signature.to_json())).class_weights,
            data.signature.class_weights);
}

TEST_F(Arrays, PicturesComeOutChannelsFirstAndNormalised) {
  Doubles pixels(45);
  for (int i = 0; i < 45; ++i) pixels[i] = 10 * (i % 3) + 1;
  write("train_x.npy", npy("<f8", "1, 5, 3, 3", raw(pixels)));
  write_labels("train_y.npy", {0});
  const Doubles input = first_input({"model.name=cnn", "data.mean=0,1,2", "data.std=2"});
  EXPECT_EQ((Doubles{input[14], input[15], input[30]}), (Doubles{0.5, 5, 9.5}));
}

TEST_F(Arrays, AugmentationReachesEveryCropAndOnlyInTraining) {
  write("train_x.npy", npy("<f8", "1, 2, 2", raw<double>({1, 2, 3, 4})));
  write_labels("train_y.npy", {0});
  const std::vector<std::string> keys{"data.padding=1", "data.flip=true"};
  EXPECT_EQ(first_input(keys), (Doubles{1, 2, 3, 4}));
  std::set<Doubles> seen;
  for (int seed = 0; seed < 150; ++seed) seen.insert(first_input(keys, seed));
  EXPECT_EQ(seen.size(), 18U);
  EXPECT_TRUE(seen.contains({0, 0, 0, 1}) && seen.contains({2, 1, 4, 3}) &&
              seen.contains({4, 0, 0, 0}));
  EXPECT_EQ(first_input(keys, 7), first_input(keys, 7));
}

TEST_F(Arrays, APythonModelGetsTheStoredShapeOrPictures) {
  write_labels("train_y.npy", {0});
  const auto shape_for = [&](const std::string& type, const std::string& shape, int bytes,
                             const std::string& key = "data.shuffle=true") {
    write("train_x.npy", npy(type, "1, " + shape, std::string(bytes, 0)));
    const Signature signature = open({"model.python=m.py:Net", key}).signature;
    return Signature::load(write("model.json", signature.to_json())).input;
  };
  EXPECT_EQ(shape_for("<f4", "", 4), Shape{1});
  EXPECT_EQ(shape_for("<f4", "5, 2", 40), (Shape{5, 2}));
  EXPECT_EQ(shape_for("<f4", "1, 2, 5, 3", 120), (Shape{1, 2, 5, 3}));
  EXPECT_EQ(shape_for("<f4", "5, 2, 3", 120, "data.mean=1,2,3"), (Shape{5, 2, 3}));
  EXPECT_EQ(shape_for("<f4", "5, 2, 3", 120, "data.flip=true"), (Shape{3, 5, 2}));
  EXPECT_EQ(shape_for("|u1", "5, 2, 3", 30), (Shape{3, 5, 2}));
  EXPECT_EQ(shape_for("|u1", "5, 2", 10), (Shape{1, 5, 2}));

  Doubles values(30);
  std::iota(values.begin(), values.end(), 0);
  write("train_x.npy", npy("<f8", "1, 5, 2, 3", raw(values)));
  EXPECT_EQ(first_input({"model.python=m.py:Net"}), values);
  const Doubles centred = first_input({"model.python=m.py:Net", "data.mean=auto"});
  EXPECT_EQ((Doubles{centred[0], centred[2], centred[29]}), (Doubles{-13.5, -13.5, 13.5}));
}

class Features : public Arrays {
 protected:
  static constexpr int kRows = 300;

  /// A feature far from 0, a constant one, and one of a tiny scale.
  Features() {
    for (int row = 0; row < kRows; ++row) {
      values.insert(values.end(), {1e9 + row % 7, 0.1, 1e-9 * std::sin(row)});
    }
    write("train_x.npy", npy("<f8", concat(kRows, ", 3"), raw(values)));
    write_labels("train_y.npy", Doubles(kRows));
  }

  Doubles values;
  std::vector<std::string> automatic{"data.mean=auto", "data.std=auto", "data.validation=0.3"};
};

TEST_F(Features, AutoStandardisesTheTrainingSplitAlone) {
  const Dataset data = open(automatic);
  Doubles sums(3);
  Doubles squares(3);
  for (const std::int64_t row : *data.train.rows) {
    Doubles input(3);
    std::int64_t label = 0;
    data.train.source->read(row, {}, input.data(), &label);
    for (int i = 0; i < 3; ++i) {
      sums[i] += input[i] / 210;
      squares[i] += input[i] * input[i] / 210;
    }
  }
  for (int i = 0; i < 3; ++i) {
    EXPECT_NEAR(sums[i], 0, 1e-6);
    EXPECT_NEAR(squares[i], i == 1 ? 0 : 1, 1e-6);
  }
  EXPECT_EQ(data.signature.std[1], 1);
  EXPECT_EQ(data.fingerprint(), open({"data.validation=0.3"}).fingerprint());

  values[3 * data.validation.row(0)] = 1e15;
  write("train_x.npy", npy("<f8", concat(kRows, ", 3"), raw(values)));
  EXPECT_EQ(open(automatic).signature.to_json(), data.signature.to_json());
}

TEST_F(Features, AutoHasTheSameBitsOnAnyNumberOfRanks) {
  constexpr int kRanks = 5;
  const Config config = config_with(automatic);
  const std::string alone = open_dataset({config}).signature.to_json();
  std::vector<std::vector<std::string>> given(kRanks);
  std::barrier meeting(kRanks);
  const auto run = [&](int rank) {
    const auto pool = [&](const std::vector<std::string>& mine) {
      given[rank] = mine;
      meeting.arrive_and_wait();
      std::vector<std::string> all;
      for (const auto& theirs : given) all.insert(all.end(), theirs.begin(), theirs.end());
      return all;
    };
    EXPECT_EQ(open_dataset({config, {}, rank, kRanks, pool}).signature.to_json(), alone);
  };
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) threads.emplace_back(run, rank);
}

TEST_F(Features, OtherInputIsScaledByWhatWasStored) {
  const Signature trained = open(automatic).signature;
  const Signature stored = Signature::load(write("model.json", trained.to_json()));
  const Path file = write("new.npy", npy("<f8", "1, 3", raw<double>({1e9, 2.1, 0})));
  const auto input_with = [&](const std::vector<std::string>& keys, const Signature& signature) {
    Doubles input(3);
    open_input({config_with(keys)}, signature, file, false)
        .test.source->read(0, {}, input.data(), input.data());
    return input;
  };
  const Doubles expected{(1e9 - trained.mean[0]) / trained.std[0], 2,
                         -trained.mean[2] / trained.std[2]};
  EXPECT_EQ(input_with(automatic, stored), expected);
  EXPECT_EQ(input_with({}, stored), expected);
  EXPECT_REFUSED(input_with({"data.mean=3"}, stored), R"(was trained with "auto")");
  EXPECT_REFUSED(input_with(automatic, open().signature), "was trained without that");
}

TEST_F(Arrays, AutoIsByChannelForPictures) {
  write("train_x.npy", npy("<f8", "2, 2, 1, 2", raw<double>({0, 2, 7, 7, 2, 0, 1, 1})));
  write_labels("train_y.npy", {0, 1});
  const Signature signature = open({"model.name=cnn", "data.mean=auto", "data.std=auto"}).signature;
  EXPECT_EQ(signature.mean, (Doubles{1, 4}));
  EXPECT_EQ(signature.std, (Doubles{1, 3}));
}

TEST(Prefetcher, KeepsTheOrderAndBoundsItsLead) {
  for (const int threads : {0, 1, 4}) {
    std::atomic<std::int64_t> taken = 3;
    Prefetcher<std::int64_t> prefetcher(3, 1000, threads, [&](std::int64_t index) {
      EXPECT_LE(index, taken + threads + 1);
      if (index == 200) refuse("item 200");
      return index;
    });
    for (; taken < 200; ++taken) ASSERT_EQ(prefetcher.next(), taken);
    EXPECT_THROW(prefetcher.next(), InputError);
  }
}

}  // namespace
}  // namespace allstep::trainer
