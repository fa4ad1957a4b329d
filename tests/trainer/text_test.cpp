#include <algorithm>
#include <utility>

#include "common/hash.h"
#include "tests/trainer/fixtures.h"

namespace allstep::trainer {
namespace {

using Ids = std::vector<std::int64_t>;

/// A token for each word, with the space before it.
class WordTokenizer : public Tokenizer {
 public:
  explicit WordTokenizer(std::int64_t size) : size_(size) {}

  std::vector<Ids> encode(std::span<const std::string_view> texts) const override {
    std::vector<Ids> all;
    std::size_t bytes = 0;
    for (std::string_view text : texts) {
      bytes += text.size();
      Ids& ids = all.emplace_back();
      while (!text.empty()) {
        const std::string_view word = text.substr(0, text.find(' ', 1));
        ids.push_back(static_cast<std::int64_t>(detail::stable_hash(word) % size_));
        text.remove_prefix(word.size());
      }
    }
    largest_call = std::max(largest_call, bytes);
    return all;
  }

  Ids ids_of(std::string_view text) const { return encode({&text, 1})[0]; }
  std::string decode(std::span<const std::int64_t> ids) const override { return join(ids); }
  std::int64_t size() const override { return size_; }
  std::uint64_t fingerprint() const override { return size_; }

  mutable std::size_t largest_call = 0;

 private:
  std::int64_t size_;
};

/// Begins each text with a token, and takes "ab" and "b a" as one, so that tokens span spaces.
class PrependingTokenizer : public WordTokenizer {
 public:
  PrependingTokenizer() : WordTokenizer(300) {}

  std::vector<Ids> encode(std::span<const std::string_view> texts) const override {
    std::vector<Ids> all;
    for (std::string_view text : texts) {
      for (Ids& ids = all.emplace_back(Ids{256}); !text.empty();) {
        const std::size_t length = text.starts_with("b a") ? 3 : text.starts_with("ab") ? 2 : 1;
        ids.push_back(length == 1 ? text[0] & 0xff : 255 + static_cast<int>(length));
        text.remove_prefix(length);
      }
    }
    return all;
  }
};

/// The first token, and every target.
Ids tokens_in(const Part& part, std::int64_t length = 4) {
  Ids tokens;
  Ids input(length);
  Ids target(length);
  for (std::int64_t i = 0; i < part.size(); ++i) {
    const std::int64_t count = part.source->read(i, {}, input.data(), target.data());
    if (i == 0) tokens.push_back(input[0]);
    tokens.insert(tokens.end(), target.begin(), target.begin() + count);
  }
  return tokens;
}

class Text : public FolderTest {
 protected:
  Config text_config(const Path& path, const std::string& extra) const {
    return config_with({"model.name=gpt", "data.format=text", "data.path=" + path.string(),
                        "data.sequence_length=4", extra});
  }

  Dataset open_text(const Path& path, const std::string& extra = "data.shuffle=true") const {
    const Config config = text_config(path, extra);
    return open_dataset(
        {.config = config, .unpack_folder = unpacked, .tokenizer = tokenizer, .weights = weights});
  }

  Dataset open_prompts(const Signature& signature, const Path& path, bool labelled = false) const {
    const Config config = text_config(folder / "data", "data.shuffle=true");
    return open_input({.config = config, .tokenizer = tokenizer}, signature, path, labelled);
  }

  std::shared_ptr<WordTokenizer> tokenizer;
  Path unpacked;
  Path weights;
};

TEST_F(Text, EveryTokenButTheFirstIsATargetOnce) {
  write("a.txt",
        "\xef\xbb\xbf"
        "abc");
  write("b/empty.txt", "");
  write("c.txt", "defghij");
  write("index.dat", std::string(9, '\0'));
  std::filesystem::create_symlink("c.txt", folder / "d.txt");
  const Dataset data = open_text(folder);
  std::string targets;
  for (std::int64_t i = 0; i < data.train.size(); ++i) {
    Ids input(4);
    Ids target(4);
    const std::int64_t count = data.train.source->read(i, {}, input.data(), target.data());
    EXPECT_EQ(input[0] + 1, target[0]);
    EXPECT_EQ(std::ranges::count(target, kNoToken), 4 - count);
    targets.append(target.begin(), target.begin() + count);
  }
  EXPECT_EQ(targets, "bcdefghij");
  EXPECT_TRUE(data.warnings.at(0).ends_with(
      "is taken from a.txt, b/empty.txt, c.txt; leaving out, as binary, index.dat"));
  EXPECT_TRUE(Signature::load(write("model.json", data.signature.to_json())).reads_bytes);
}

TEST_F(Text, IdsSetTheVocabularyOrMustFitIt) {
  write("train.npy", npy("<u2", "2, 3", raw<std::uint16_t>({1, 2, 3, 4, 500, 6})));
  write("val.npy", npy("<u2", "2,", raw<std::uint16_t>({1, 600})));
  const Dataset data = open_text(folder);
  EXPECT_EQ((Ids{data.signature.outputs, data.train.size(), data.validation.size()}),
            (Ids{601, 2, 1}));
  EXPECT_REFUSED(open_text(folder, "model.vocabulary=500"),
                 "train.npy: sample 1 has the token id 500");
  EXPECT_REFUSED(open_text(folder, "data.sequence_length=1"), "has rows of 3 tokens");
  EXPECT_REFUSED(open_text(write("short.txt", "a")), "too little text");
  EXPECT_REFUSED(open_text(write("wide.txt", std::string("\xff\xfex\0y\0", 6))),
                 "wide.txt:1: the line is not UTF-8");
}

TEST_F(Text, AFolderThatHoldsItselfIsRefused) {
  write("a/a.txt", "abc");
  std::filesystem::create_directory_symlink("..", folder / "a/up");
  EXPECT_REFUSED(open_text(folder), "is a link to a folder that holds it");
}

TEST_F(Text, RawIdsAreReadInPlaceOfWhatMadeThem) {
  const std::vector<std::uint16_t> ids{640, 2, 50256, 4, 5, 6};  // 640 begins like a pickle.
  write("train.bin", raw(ids));
  write("val.bin", raw<std::uint16_t>({7, 8}));
  write("input.txt", "the text");
  write("prepare.py", "print()");
  const Dataset data = open_text(folder);
  EXPECT_EQ(tokens_in(data.train), Ids(ids.begin(), ids.end()));
  EXPECT_EQ(tokens_in(data.validation), (Ids{7, 8}));
  EXPECT_EQ(data.signature.outputs, 50257);
  EXPECT_FALSE(data.signature.reads_bytes);
  EXPECT_TRUE(data.warnings.at(0).ends_with(
      "is taken from train.bin, val.bin; leaving out prepare.py, input.txt"));
  EXPECT_EQ(tokens_in(open_text(folder / "val.bin").train), (Ids{7, 8}));
}

TEST_F(Text, RawIdsOfAnotherTypeAreNotMisread) {
  const Path wide = write("wide.bin", raw(std::vector<std::uint32_t>(40, 100000)));
  EXPECT_REFUSED(open_text(wide), "set data.token_type");
  EXPECT_EQ(tokens_in(open_text(wide, "data.token_type=uint32").train), Ids(40, 100000));
  EXPECT_REFUSED(open_text(write("a.bin", "\1\2\3")), "no whole number of uint16 ids");

  std::vector<std::int32_t> header{20240520, 1, 3};
  header.resize(256);
  const std::string llm_c = raw(header) + raw<std::uint16_t>({9, 8, 7});
  EXPECT_EQ(tokens_in(open_text(write("a.bin", llm_c)).train), (Ids{9, 8, 7}));
  EXPECT_REFUSED(open_text(write("a.bin", llm_c.substr(0, 1028))), "is cut off");

  EXPECT_TRUE(open_text(write("a.bin", std::string(100, 'a'))).signature.reads_bytes);
  EXPECT_REFUSED(open_text(write("a.bin", "<!DOCTYPE html>" + std::string(99, ' '))), "a web page");
  EXPECT_REFUSED(open_text(write("a.bin", "PK\3\4..")), "a zip archive");
  for (const char* name : {"a.bin", "a.txt", "a.npy"}) {
    EXPECT_REFUSED(open_text(write(name, "version https://git-lfs.github.com/spec/v1\n")),
                   "is a Git LFS pointer");
  }
}

TEST_F(Text, BytesNeverReachAModelOfTokens) {
  const Path text = write("prompt.txt", "some text");
  // Ids can be as few as bytes.
  write("data/train.bin", raw<std::uint16_t>({1, 255, 3}));
  const Signature of_ids =
      Signature::load(write("old/model.json", open_text(folder / "data").signature.to_json()));
  EXPECT_REFUSED(open_prompts(of_ids, text), "would be read as bytes");
  EXPECT_REFUSED(open_prompts(of_ids, text, /*labelled=*/true), "would be read as bytes");
  EXPECT_REFUSED(open_text(text, "model.init=" + (folder / "old").string()), "is a model of 256");
  write("data/val.txt", "abc");
  EXPECT_REFUSED(open_text(folder / "data"), "val.txt would be read as bytes");

  EXPECT_TRUE(detail::contains(open_text(text, "model.vocabulary=300").warnings.at(0), "as bytes"));
  weights = write("hub/model.safetensors", "");
  EXPECT_REFUSED(open_text(text, "model.vocabulary=50257"), "is a model of 50,257 tokens");
  EXPECT_TRUE(open_text(text).signature.reads_bytes);
}

TEST_F(Text, ASignatureThatDoesNotSayGoesByTheTrainingData) {
  const Path text = write("prompt.txt", "some text");
  EXPECT_TRUE(open_prompts({{4}, 256}, text).signature.reads_bytes);
  EXPECT_REFUSED(open_prompts({{4}, 300}, text), "would be read as bytes");
  write("data/train.txt", "abc");
  EXPECT_TRUE(open_prompts({{4}, 300}, text).signature.reads_bytes);
  write("data/train.npy", "");
  EXPECT_REFUSED(open_prompts({{4}, 256}, text), "would be read as bytes");
}

TEST_F(Text, ATokenizerMakesTheIdsOfFilesAndPrompts) {
  const Path text = write("data/a.txt", "one two three four five six");
  const Dataset of_bytes = open_text(text);
  tokenizer = std::make_shared<WordTokenizer>(1000);
  const Dataset data = open_text(text);
  EXPECT_EQ(tokens_in(data.train), tokenizer->ids_of("one two three four five six"));
  EXPECT_EQ(data.signature.outputs, 1000);

  const Signature trained = Signature::load(write("model.json", data.signature.to_json()));
  const Path prompts = write("prompts.txt", "a\r\nb c\n");
  const Dataset opened = open_prompts(trained, prompts);
  Ids input(4);
  input.resize(opened.test.source->read(1, {}, input.data(), input.data()));
  EXPECT_EQ(input, tokenizer->ids_of("b c"));
  EXPECT_EQ(opened.test.source->name(1), "b c");
  EXPECT_EQ(tokens_in(open_prompts(trained, text, /*labelled=*/true).test), tokens_in(data.train));

  EXPECT_REFUSED(open_prompts(of_bytes.signature, prompts), "was trained on bytes");
  EXPECT_REFUSED(tokens_in(open_text(text, "model.vocabulary=2").train), "go from 0 to 1");
  EXPECT_REFUSED(open_text(write("b.txt", "a\ncaf\xe9 b")), "b.txt:2: the line is not UTF-8");
  EXPECT_REFUSED(open_text(write("b.txt", "")), "too little text");
  tokenizer = std::make_shared<WordTokenizer>(999);
  EXPECT_NE(open_text(text).fingerprint(), data.fingerprint());
  EXPECT_REFUSED(open_prompts(trained, prompts), "is not the tokenizer that the model");
}

TEST_F(Text, ACorpusHasTheIdsOfItsWholeText) {
  tokenizer = std::make_shared<PrependingTokenizer>();
  std::mt19937 random(1);
  using Parts = std::vector<std::string>;
  for (const Parts& parts : {Parts{"a", "b", " "}, {"a", "b", "語"}, {"ab", "\n"}, {"b ac"}}) {
    std::string corpus;
    while (corpus.size() < 300000) corpus += parts[random() % parts.size()];
    EXPECT_TRUE(tokens_in(open_text(write("a.txt", corpus)).train) == tokenizer->ids_of(corpus))
        << join(parts);
  }
}

TEST_F(Text, ALargeCorpusIsTokenizedOnceInBoundedCalls) {
  std::string corpus;
  for (int i = 0; corpus.size() < 9 << 20; ++i) corpus += concat(" é", std::string(300, 'a'), i);
  const Path file = write("corpus.txt", corpus);
  tokenizer = std::make_shared<WordTokenizer>(100000);
  unpacked = folder / "unpacked";
  const Ids tokens = tokens_in(open_text(file, "data.sequence_length=100").train, 100);
  EXPECT_LT(std::exchange(tokenizer->largest_call, 0), 2U << 20);
  EXPECT_EQ(tokens_in(open_text(file, "data.sequence_length=100").train, 100), tokens);
  EXPECT_EQ(tokenizer->largest_call, 0U);
  EXPECT_EQ(tokens, tokenizer->ids_of(corpus));

  // Without spaces, it is still cut only between characters.
  std::string dense;
  while (dense.size() < 100000) dense += "語";
  EXPECT_EQ(tokens_in(open_text(write("dense.txt", dense)).train).size(), 4U);
}

}  // namespace
}  // namespace allstep::trainer
