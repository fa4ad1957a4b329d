#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

#include "common/checksum.h"
#include "common/text.h"
#include "runtime/checkpoint/formats/manifest.h"
#include "runtime/checkpoint/formats/safetensors_header.h"

namespace allstep::detail {
namespace {

std::string with_length(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 'x');
}

/// Gives a manifest's text the right checksum, so that the parser gets past it.
std::string sealed(std::string text) {
  const std::string key = "\"manifest_crc32\"";
  text.resize(std::min(text.rfind(key), text.size()));
  return text + key + ": " + std::to_string(checksum(text)) + "}";
}

template <typename Parse>
std::string refusal(const Parse& parse, const std::string& text) {
  try {
    parse(text);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

std::string sample_header() {
  return render_safetensors(
             {{{"a", "F32", {2, 3}, 0, 24}, {"b", "U8", {0}, 0, 0}, {"c", "I16", {}, 0, 2}},
              {{"format", "pt"}}})
      .substr(8);
}

std::string sample_manifest() {
  Manifest manifest{12, 0.25, {{100, 7}, {200, 8}}};
  manifest.values = {{"model", {{"steps", 12}, {"manifest_crc32", 1}}}};
  return render_manifest(manifest);
}

std::string mutated(std::string text, std::mt19937& random) {
  static const std::vector<std::string> tokens{"-1",
                                               "0",
                                               "1e99",
                                               "9223372036854775807",
                                               "18446744073709551615",
                                               "4294967296",
                                               "[",
                                               "]",
                                               "{",
                                               "}",
                                               "\"",
                                               "\\",
                                               ",",
                                               ":",
                                               "null",
                                               "[]",
                                               "{}",
                                               "\"F64\"",
                                               "1.5",
                                               std::string(1, '\0'),
                                               "\xff"};
  for (auto edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const std::size_t at = random() % text.size();
    const std::size_t digit = std::min(text.find_first_of("0123456789", at), text.size() - 1);
    switch (random() % 5) {
      case 0:
        text[at] = static_cast<char>(random());
        break;
      case 1:
        text.erase(at, random() % 12);
        break;
      case 2:
        text.insert(at, text.substr(random() % text.size(), random() % 40));
        break;
      case 3:
        text.insert(at, tokens[random() % tokens.size()]);
        break;
      default:
        text.replace(digit, 1, tokens[random() % tokens.size()]);
    }
  }
  return text;
}

int fuzz_rounds() {
  const char* rounds = std::getenv("ALLSTEP_FUZZ_ROUNDS");
  return rounds == nullptr ? 10000 : std::stoi(rounds);
}

TEST(Safetensors, ReadsWhatItWrites) {
  const std::string file = with_length(sample_header(), 26);
  const SafetensorsHeader header = parse_safetensors(file);
  ASSERT_EQ(header.entries.size(), 3);
  EXPECT_EQ(header.entries[0].shape, (std::vector<std::int64_t>{2, 3}));
  EXPECT_EQ(header.entries[0].begin % 8, 0);
  EXPECT_EQ(header.entries[2].begin, file.size() - 2);
  EXPECT_EQ(header.metadata.at("format"), "pt");
}

TEST(Safetensors, NamesWhatIsWrong) {
  const auto entry = [](const std::string& shape, const std::string& offsets) {
    return R"({"w":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "it is empty"},
      {"PK\3\4 and so on", "a zip archive, as torch.save()"},
      {"\x80\x02\x8a\nl\xfc\x9c", "safetensors.torch.save_file()"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "git lfs pull"},
      {"\xef\xbb\xbf\n<!DOCTYPE html>\n<html>", "a web page"},
      {"Entry not found", "it is no safetensors file"},
      {std::string(4096, '\0'), "it is no safetensors file"},
      {"\1\2\3", "it is no safetensors file"},
      {with_length(R"({"w":[]})", 0), "w: it describes no tensor"},
      {with_length(R"({"w":{"dtype":"F32","shape":[0]}})", 0), "w: \"data_offsets\" is missing"},
      {with_length(R"({"__metadata__":{"a":["b"]}})", 0), "something else than strings"},
      {with_length(entry("[[2]]", "[0,8]"), 8), "no whole number"},
      {with_length(replace_all(entry("[1]", "[0,4]") + entry("[1]", "[4,8]"), "}{", ","), 8),
       "gap or overlap before w"},
      {std::string(8, '\xff') + "{}", "the limit is 100000000"},
      {with_length("{}    ", 0).substr(0, 11), "cut off within its header"},
      {with_length(entry("[2]", "[0,8]"), 7), "cut off within w"},
      {with_length(entry("[2]", "[0,8]"), 9), "1 bytes follow"},
      {with_length(entry("[2]", "[4,12]"), 12), "gap or overlap"},
      {with_length(entry("[3]", "[0,8]"), 8), "12 bytes that its shape needs"},
      {with_length(entry("[-2]", "[0,8]"), 8), "negative"},
      {with_length(entry("[4294967296,4294967296]", "[0,0]"), 0), "too large"},
      {with_length(entry("[0,4611686018427387904]", "[0,0]"), 0), "too large"},
      {with_length(entry("[1000000000000]", "[0,4000000000000]"), 0), "cut off within w"},
      {with_length("{\"a\":" + std::string(100000, '['), 0), "nested"}};
  for (const auto& [file, cause] : cases) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, refusal(parse_safetensors, file));
  }
}

TEST(Safetensors, PassesOverWhatOtherWritersAdd) {
  std::string header = R"({"__metadata__":null,"w":{"more":{"shape":[-1],"dtype":"?"},"shape":[2],)"
                       R"("notes":[1,"a"],"data_offsets":[0,2],"dtype":"F8_E8M0"}})";
  header.resize(0x280, ' ');  // The file now starts as a pickle does.
  const SafetensorsHeader parsed = parse_safetensors(with_length(header, 2));
  ASSERT_EQ(parsed.entries.size(), 1);
  EXPECT_EQ(parsed.entries[0].dtype, "F8_E8M0");
  EXPECT_EQ(parsed.entries[0].shape, std::vector<std::int64_t>{2});
}

TEST(Safetensors, AHeaderHasLimits) {
  std::string shape = R"({"w":{"dtype":"U8","shape":[)";
  for (int index = 0; index < 64; ++index) shape += "1,";
  EXPECT_EQ(refusal(parse_safetensors, with_length(shape + "1]}}", 0)),
            "w: it has more than 64 dimensions");
  std::string metadata = R"({"__metadata__":{)";
  for (int index = 0; index < 500'000; ++index)
    metadata += '"' + std::to_string(index) + R"(":"",)";
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "more than 500000",
                      refusal(parse_safetensors, with_length(metadata + R"("last":""}})", 0)));
}

TEST(Safetensors, FuzzedFilesAreRefusedOrLieWithinThemselves) {
  std::mt19937 random(1);
  const std::string header = sample_header();
  int accepted = 0;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const std::string file = round % 4 == 0 ? mutated(with_length(header, 26), random)
                                            : with_length(mutated(header, random), 26);
    if (refusal(parse_safetensors, file) != "accepted") continue;
    ++accepted;
    for (const auto& entry : parse_safetensors(file).entries) {
      ASSERT_LE(entry.begin, file.size());
      ASSERT_LE(entry.bytes, file.size() - entry.begin);
      ASSERT_LE(count_elements(entry.shape), entry.bytes);
    }
  }
  EXPECT_GT(accepted, 0);
}

TEST(Manifest, ReadsWhatItWrites) {
  EXPECT_EQ(render_manifest(parse_manifest(sample_manifest())), sample_manifest());
  EXPECT_EQ(parse_manifest(sample_manifest()).files[1].bytes, 200);
}

TEST(Manifest, NoFlippedBitChangesWhatItSays) {
  const std::string text = sample_manifest();
  for (std::size_t bit = 0; bit < text.size() * 8; ++bit) {
    std::string flipped = text;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    if (refusal(parse_manifest, flipped) == "accepted") {
      EXPECT_EQ(render_manifest(parse_manifest(flipped)), text);
    }
  }
}

TEST(Manifest, ALaterVersionIsNoDamageAndFilesStayInTheFolder) {
  const auto edited = [](const std::string& from, const std::string& to) {
    std::string text = sample_manifest();
    return sealed(text.replace(text.find(from), from.size(), to));
  };
  EXPECT_THROW(parse_manifest(edited("\"version\": 1", "\"version\": 2")), NewerFormat);
  EXPECT_EQ(refusal(parse_manifest, edited("rank-1", "../rank-1")), "it lists an unexpected file");
}

TEST(Manifest, FuzzedOnesAreRefusedOrMakeSense) {
  std::mt19937 random(2);
  const std::string text = sample_manifest();
  int accepted = 0;
  for (int round = 0; round < fuzz_rounds(); ++round) {
    const std::string candidate = sealed(mutated(text, random));
    if (refusal(parse_manifest, candidate) != "accepted") continue;
    ++accepted;
    const Manifest manifest = parse_manifest(candidate);
    ASSERT_GE(manifest.step, 0);
    ASSERT_FALSE(manifest.files.empty());
    ASSERT_TRUE(manifest.values.is_object());
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace allstep::detail
