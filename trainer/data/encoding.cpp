// Whole corpora through data.tokenizer, in bounded memory.
#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "common/hash.h"
#include "trainer/data/tokens.h"

namespace allstep::trainer {
namespace {

// A tokenizer needs about a hundred times the memory of the text that it is given at once, and
// works on several texts in parallel.
constexpr std::size_t kPassageBytes = 32 << 10;
constexpr std::size_t kBatchBytes = 1 << 20;
/// How much text on either side of a cut decides the tokens there.
constexpr std::size_t kContextBytes = 256;
/// How far a cut may move back to reach the end of a token.
constexpr std::size_t kLongestTokenBytes = 128;
/// What one rank tokenizes for all.
constexpr std::size_t kPieceBytes = 8 << 20;

struct Passage {
  const TextFile* file;
  std::string_view text;
};

using Ids = std::vector<std::int64_t>;

/// A place in a file where one passage's tokens end and the next one's begin.
struct Cut {
  std::string_view text;  ///< The whole file.
  std::size_t at = 0;
  /// The next passage is encoded from here on, lest the tokenizer take it for the start of a text.
  std::size_t context = at;
  std::size_t context_tokens = 0;
};

/// The start of the character that has the byte `at`, or the end of the text.
std::size_t character_start(std::string_view text, std::size_t at) {
  if (at >= text.size()) return text.size();
  for (int back = 0; back < 3 && at > 0 && (text[at] & 0xc0) == 0x80; ++back) --at;
  return at;
}

/// Ends where tokenizers split anyway, if it can: before a single space, or after a line.
std::string_view first_passage(std::string_view text) {
  if (text.size() <= kPassageBytes + 1) return text;
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(text[at]); };
  for (std::size_t at = kPassageBytes; at > kPassageBytes / 2; --at) {
    if (byte(at - 1) > ' ' && byte(at) == ' ' && byte(at + 1) > ' ') return text.substr(0, at);
  }
  for (std::size_t at = kPassageBytes; at > kPassageBytes / 2; --at) {
    if (byte(at - 1) == '\n' && byte(at) > ' ') return text.substr(0, at);
  }
  return text.substr(0, character_start(text, kPassageBytes));
}

/// Splits off the first passages, of about `bytes` in all.
std::span<const Passage> take_passages(std::span<const Passage>& passages, std::size_t bytes) {
  std::size_t count = 0;
  for (std::size_t sum = 0; count < passages.size() && sum < bytes; ++count) {
    sum += passages[count].text.size();
  }
  const std::span<const Passage> taken = passages.first(count);
  passages = passages.subspan(count);
  return taken;
}

/// The texts are copied, so that a file that changes cannot differ from what was checked.
std::vector<Ids> encode_copies(const Tokenizer& tokenizer, const std::vector<std::string>& texts,
                               std::span<const Passage> passages) {
  for (const Passage& passage : passages) passage.file->text.check();
  return tokenizer.encode(std::vector<std::string_view>(texts.begin(), texts.end()));
}

/// Moves each cut back to where the tokens before it do not depend on the text after it. One that
/// lies within an endless token stays, and has no context.
void settle(const Tokenizer& tokenizer, std::span<const Passage> passages, std::vector<Cut>& cuts) {
  std::vector<std::pair<Cut*, std::size_t>> tries;
  for (Cut& cut : cuts) {
    if (cut.at > 0 && cut.at < cut.text.size()) tries.emplace_back(&cut, cut.at);
  }
  while (!tries.empty()) {
    const auto context_of = [](const Cut& cut, std::size_t at) {
      return character_start(cut.text, at - kContextBytes);
    };
    std::vector<std::string> texts;
    for (const auto& [cut, at] : tries) {
      const std::size_t from = context_of(*cut, at);
      for (const std::size_t to : {at, character_start(cut->text, at + kContextBytes)})
        texts.emplace_back(cut->text.substr(from, to - from));
    }
    const std::vector<Ids> ids = encode_copies(tokenizer, texts, passages);
    auto before = ids.begin();
    for (const auto& [cut, at] : std::exchange(tries, {})) {
      if (std::ranges::mismatch(before[0], before[1]).in1 == before[0].end()) {
        *cut = {cut->text, at, context_of(*cut, at), before->size()};
      } else if (cut->at - at < kLongestTokenBytes) {
        tries.emplace_back(cut, character_start(cut->text, at - 1));
      }
      before += 2;
    }
  }
}

void write_ids(const DataContext& context, std::span<const Passage> passages, int width,
               const WriteBytes& write) {
  while (!passages.empty()) {
    const std::span<const Passage> batch = take_passages(passages, kBatchBytes);
    std::vector<Cut> cuts;  // The start and the end of each passage.
    for (const Passage& passage : batch) {
      const std::string_view file = passage.file->text.view();
      passage.file->text.check();
      detail::require_utf8(passage.file->name, file, passage.text);
      const auto start = static_cast<std::size_t>(passage.text.data() - file.data());
      cuts.insert(cuts.end(), {{file, start}, {file, start + passage.text.size()}});
    }
    if (!context.first_rules) settle(*context.tokenizer, batch, cuts);
    std::vector<std::string> texts;
    texts.reserve(batch.size());
    for (auto cut = cuts.begin(); cut != cuts.end(); cut += 2) {
      texts.emplace_back(cut->text.substr(cut->context, cut[1].at - cut->context));
    }
    std::string bytes;
    auto cut = cuts.begin();
    for (const Ids& ids : encode_copies(*context.tokenizer, texts, batch)) {
      for (std::size_t token = cut->context_tokens; token < ids.size(); ++token) {
        for (int i = 0; i < width; ++i) bytes += static_cast<char>(ids[token] >> (8 * i));
      }
      cut += 2;
    }
    write(bytes);
  }
}

/// The passage, and what else decides its tokens.
std::string_view with_surroundings(const Passage& passage) {
  constexpr std::size_t kReach = 2 * kContextBytes;
  const std::string_view file = passage.file->text.view();
  const auto start = static_cast<std::size_t>(passage.text.data() - file.data());
  const std::size_t before = std::min(start, kReach);
  return file.substr(start - before, before + passage.text.size() + kReach);
}

Array encode_piece(const DataContext& context, std::span<const Passage> passages,
                   const std::string& name, const Path& folder) {
  const Tokenizer& tokenizer = *context.tokenizer;
  std::uint64_t identity = tokenizer.fingerprint();
  for (const Passage& passage : passages) {
    identity = detail::mix(
        identity, fingerprint(context.first_rules ? passage.text : with_surroundings(passage)));
  }
  const int width = tokenizer.size() <= 1 << 16 ? 2 : 4;
  const Bytes ids = unpack_once(folder, identity, name, [&](const WriteBytes& write) {
    write_ids(context, passages, width, write);
  });
  return {name, ids, {{'u', width}, {std::ssize(ids.view()) / width}}};
}

}  // namespace

std::vector<Array> encode_texts(const DataContext& context, const std::string& name,
                                const std::vector<TextFile>& texts) {
  std::vector<Passage> passages;
  std::int64_t bytes = 0;
  for (const TextFile& file : texts) {
    bytes += std::ssize(file.text.view());
    for (std::string_view rest = file.text.view(); !rest.empty();) {
      passages.push_back({&file, first_passage(rest)});
      rest.remove_prefix(passages.back().text.size());
    }
  }
  std::vector<std::span<const Passage>> pieces;
  for (std::span<const Passage> rest = passages; !rest.empty() || pieces.empty();) {
    pieces.push_back(take_passages(rest, kPieceBytes));
  }

  const Path folder = bytes < kSharedBytes ? Path() : context.unpack_folder;
  std::vector<std::optional<Array>> made(pieces.size());
  // Each rank goes round from a start of its own, and so finds made what the others began with.
  const std::size_t start = pieces.size() * context.rank / context.ranks;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const std::size_t piece = (start + i) % pieces.size();
    made[piece] = encode_piece(context, pieces[piece], name, folder);
  }
  std::vector<Array> ids;
  ids.reserve(made.size());
  for (std::optional<Array>& piece : made) ids.push_back(std::move(*piece));
  return ids;
}

}  // namespace allstep::trainer
