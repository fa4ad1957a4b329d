// data.format = "text": bytes, or token ids in a .npy file.
#include <algorithm>
#include <set>

#include "common/hash.h"
#include "trainer/data/formats.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool holds_ids(const Path& file) { return lower_case(file.extension()) == ".npy"; }

/// Files of bytes laid end to end, or one array of ids.
class Tokens {
 public:
  explicit Tokens(const Path& path) : name_(short_path(path)) {
    if (is_folder(path)) {
      add_folder(path);
    } else if (holds_ids(path)) {
      ids_ = parse_npy(name_, Bytes::map(path));
      if (ids_->shape().size() > 2) {
        refuse(name_, " has the shape ", shape_text(ids_->shape()),
               "; token ids are [N], or [N, T] with a sample in each row");
      }
    } else {
      add_file(path, Bytes::map(path));
    }
  }

  const std::string& name() const { return name_; }
  std::int64_t size() const { return ids_ ? count_elements(ids_->shape()) : starts_.back(); }
  /// The tokens in a row, if the file sets the samples apart; else 0.
  std::int64_t row_size() const { return ids_ && ids_->row_size() > 1 ? ids_->row_size() : 0; }
  const std::optional<Array>& ids() const { return ids_; }

  /// Throws unless every token is below `end`. Returns how large a vocabulary they need.
  std::int64_t check(std::int64_t end, std::string_view advice) const {
    if (ids_) return 1 + check_ids(*ids_, end, "token id", advice);
    if (end < 256)
      refuse(name_, " is read as bytes, which need a model.vocabulary of at least 256");
    return 256;
  }

  /// In an array with rows, only whole rows can be read.
  void read(std::int64_t first, std::int64_t count, std::int64_t* out) const {
    if (ids_) {
      std::vector<double> values(count);
      ids_->read(first / ids_->row_size(), count / ids_->row_size(), values.data());
      std::ranges::transform(values, out, [](double id) { return static_cast<std::int64_t>(id); });
      return;
    }
    for (auto file = std::ranges::upper_bound(starts_, first) - starts_.begin() - 1; count > 0;
         ++file) {
      const std::string_view piece = texts_[file].substr(first - starts_[file], count);
      for (const unsigned char byte : piece) *out++ = byte;
      first += std::ssize(piece);
      count -= std::ssize(piece);
    }
  }

  std::vector<std::string_view> lines() const {
    std::vector<std::string_view> lines;
    for (std::string_view text : texts_) {
      while (!text.empty()) {
        lines.push_back(text.substr(0, text.find_first_of("\r\n")));
        text.remove_prefix(lines.back().size());
        if (text.starts_with('\r')) text.remove_prefix(1);
        if (text.starts_with('\n')) text.remove_prefix(1);
      }
    }
    return lines;
  }

  std::uint64_t fingerprint() const {
    std::uint64_t hash = ids_ ? ids_->fingerprint() : 0;
    for (const std::string_view text : texts_) {
      hash = detail::mix(hash, trainer::fingerprint(text, (std::size_t{64} << 20) / texts_.size()));
    }
    return hash;
  }

 private:
  void add_file(const Path& path, Bytes file) {
    std::string_view text = file.view();
    if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
      refuse(short_path(path), " is saved as UTF-16; save it as UTF-8");
    }
    if (text.starts_with("\x1f\x8b") || text.starts_with("PK\x03\x04")) {
      refuse(short_path(path), " is compressed; unpack it, or save it as plain text");
    }
    if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
    texts_.push_back(text);
    starts_.push_back(starts_.back() + std::ssize(text));
    files_.push_back(std::move(file));
  }

  /// Leaves out binary files, and links to files that it has already.
  void add_folder(const Path& folder) {
    std::set<Path> seen;
    for (const Path& path : list_files(folder)) {
      std::error_code error;
      if (!seen.insert(std::filesystem::weakly_canonical(path, error)).second) continue;
      Bytes file = Bytes::map(path);
      const std::string_view start = file.view().substr(0, 4096);
      const bool utf16 = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff");
      if (utf16 || start.find('\0') == std::string_view::npos) add_file(path, std::move(file));
    }
    if (files_.empty()) refuse(name_, " has no text files and no train.npy");
  }

  std::string name_;
  std::optional<Array> ids_;
  std::vector<Bytes> files_;
  std::vector<std::string_view> texts_;
  std::vector<std::int64_t> starts_{0};
};

/// Cuts the tokens into samples so that each but the first is a target exactly once.
class Windows : public Source {
 public:
  Windows(Tokens tokens, std::int64_t length) : tokens_(std::move(tokens)), length_(length) {
    if (tokens_.size() < 2)
      refuse(tokens_.name(), " has too little text: ", counted(tokens_.size(), "token"));
    if (tokens_.row_size() > length + 1) {
      refuse(tokens_.name(), " has rows of ", tokens_.row_size(),
             " tokens, but data.sequence_length = ", length, " allows ", length + 1);
    }
  }

  std::int64_t size() const override {
    const std::int64_t row = tokens_.row_size();
    return row > 0 ? tokens_.size() / row : (tokens_.size() - 2) / length_ + 1;
  }

  std::int64_t read(std::int64_t index, Augmentation /*seed*/, Slot input,
                    Slot target) const override {
    const std::int64_t row = tokens_.row_size();
    const std::int64_t first = index * (row > 0 ? row : length_);
    std::vector<std::int64_t> window(row > 0 ? row : std::min(length_ + 1, tokens_.size() - first));
    tokens_.read(first, std::ssize(window), window.data());
    const std::int64_t count = std::ssize(window) - 1;
    std::fill_n(std::copy_n(window.begin(), count, std::get<std::int64_t*>(input)), length_ - count,
                0);
    std::fill_n(std::copy_n(window.begin() + 1, count, std::get<std::int64_t*>(target)),
                length_ - count, kNoToken);
    return count;
  }

  std::uint64_t fingerprint() const override { return tokens_.fingerprint(); }

 private:
  Tokens tokens_;
  std::int64_t length_;
};

/// Texts to continue: the lines of a file, or the rows of an array. A long one keeps its end.
class Prompts : public Source {
 public:
  Prompts(Tokens tokens, std::int64_t length)
      : tokens_(std::move(tokens)), lines_(tokens_.lines()), length_(length) {
    if (tokens_.size() == 0) refuse(tokens_.name(), " is empty");
  }

  std::int64_t size() const override {
    return tokens_.ids() ? tokens_.size() / row_size() : std::ssize(lines_);
  }

  std::int64_t read(std::int64_t index, Augmentation /*seed*/, Slot input,
                    Slot /*target*/) const override {
    std::vector<std::int64_t> prompt;
    if (tokens_.ids()) {
      prompt.resize(row_size());
      tokens_.read(index * row_size(), row_size(), prompt.data());
    } else {
      for (const unsigned char byte : lines_[index].empty() ? "\n" : lines_[index])
        prompt.push_back(byte);
    }
    const std::int64_t count = std::min(std::ssize(prompt), length_);
    std::fill_n(std::copy(prompt.end() - count, prompt.end(), std::get<std::int64_t*>(input)),
                length_ - count, 0);
    return count;
  }

  std::optional<std::string> name(std::int64_t index) const override {
    return tokens_.ids() ? std::nullopt : std::optional(std::string(lines_[index]));
  }

  std::uint64_t fingerprint() const override { return tokens_.fingerprint(); }

 private:
  /// An array of one dimension is one prompt.
  std::int64_t row_size() const {
    return tokens_.ids()->shape().size() == 1 ? tokens_.size() : tokens_.ids()->row_size();
  }

  Tokens tokens_;
  std::vector<std::string_view> lines_;
  std::int64_t length_;
};

/// Such as train.txt or val.npy. Empty if there is none.
Path part_in(const Path& folder, const PartNames& names) {
  if (!is_folder(folder)) return {};
  for (const char* extension : {".npy", ".txt"}) {
    for (const std::string& name : names) {
      if (Path file = folder / (name + extension); is_present(file)) return file;
    }
  }
  return {};
}

constexpr std::string_view kMoreTokens = "; model.vocabulary sets their number";

}  // namespace

Dataset open_text(const DataContext& context) {
  const Config& config = context.config;
  const std::int64_t length = *config.data.sequence_length;
  Dataset data{{{length}, config.model.vocabulary.value_or(0)}};
  const auto open = [&](const Path& path) {
    Tokens tokens(path);
    const std::int64_t needed =
        tokens.check(config.model.vocabulary.value_or(kMaxOutputs), kMoreTokens);
    data.signature.outputs = std::max(data.signature.outputs, needed);
    data.signature.reads_tokens = data.signature.reads_tokens || tokens.ids();
    data.signature.reads_bytes = !data.signature.reads_tokens;
    return Part{std::make_shared<Windows>(std::move(tokens), length)};
  };
  const Path train = part_in(config.data.path, kTrainNames);
  data.train = open(train.empty() ? config.data.path : train);
  if (train.empty()) return data;
  if (const Path file = part_in(config.data.path, kValidationNames); !file.empty())
    data.validation = open(file);
  if (const Path file = part_in(config.data.path, kTestNames); !file.empty())
    data.test = open(file);
  return data;
}

Dataset open_text(const DataContext& /*context*/, const Signature& signature, const Path& path,
                  bool labelled) {
  Tokens tokens(path);
  tokens.check(signature.outputs, kMoreTokens);
  Dataset data{signature};
  if (!signature.reads_tokens && signature.outputs == 256) data.signature.reads_bytes = true;
  if (labelled) {
    data.test.source = std::make_shared<Windows>(std::move(tokens), signature.input[0]);
  } else {
    data.test.source = std::make_shared<Prompts>(std::move(tokens), signature.input[0]);
  }
  return data;
}

}  // namespace allstep::trainer
