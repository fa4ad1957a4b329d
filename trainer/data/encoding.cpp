// Whole corpora through data.tokenizer, in bounded memory.
#include <algorithm>
#include <optional>
#include <span>

#include "common/hash.h"
#include "trainer/data/tokens.h"

namespace allstep::trainer {
namespace {

// A tokenizer needs about a hundred times the memory of the text that it is given at once, and
// works on several texts in parallel.
constexpr std::size_t kPassageBytes = 32 << 10;
constexpr std::size_t kBatchBytes = 1 << 20;
/// What one rank tokenizes for all.
constexpr std::size_t kPieceBytes = 8 << 20;

struct Passage {
  const TextFile* file;
  std::string_view text;
};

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
  std::size_t end = kPassageBytes;
  while (end > kPassageBytes - 3 && (byte(end) & 0xc0) == 0x80) --end;
  return text.substr(0, end);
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

void write_ids(const Tokenizer& tokenizer, std::span<const Passage> passages, int width,
               const WriteBytes& write) {
  while (!passages.empty()) {
    const std::span<const Passage> batch = take_passages(passages, kBatchBytes);
    // The texts are copied, so that a file that changes cannot differ from what was checked.
    std::vector<std::string> texts;
    texts.reserve(batch.size());
    for (const Passage& passage : batch) {
      texts.emplace_back(passage.text);
      passage.file->text.check();
      detail::require_utf8(passage.file->name, passage.file->text.view(), passage.text);
    }
    std::string bytes;
    for (const auto& ids :
         tokenizer.encode(std::vector<std::string_view>(texts.begin(), texts.end()))) {
      for (const std::int64_t id : ids) {
        for (int i = 0; i < width; ++i) bytes += static_cast<char>(id >> (8 * i));
      }
    }
    write(bytes);
  }
}

Array encode_piece(const Tokenizer& tokenizer, std::span<const Passage> passages,
                   const std::string& name, const Path& folder) {
  std::uint64_t identity = tokenizer.fingerprint();
  for (const Passage& passage : passages) {
    identity = detail::mix(identity, fingerprint(passage.text));
  }
  const int width = tokenizer.size() <= 1 << 16 ? 2 : 4;
  const Bytes ids = unpack_once(folder, identity, name, [&](const WriteBytes& write) {
    write_ids(tokenizer, passages, width, write);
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
    made[piece] = encode_piece(*context.tokenizer, pieces[piece], name, folder);
  }
  std::vector<Array> ids;
  ids.reserve(made.size());
  for (std::optional<Array>& piece : made) ids.push_back(std::move(*piece));
  return ids;
}

}  // namespace allstep::trainer
