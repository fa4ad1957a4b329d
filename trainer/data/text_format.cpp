// data.format = "text": bytes, text through a tokenizer, or token ids.
#include <algorithm>

#include "trainer/data/formats.h"
#include "trainer/data/tokens.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::int64_t kByteValues = 256;
/// Up to this many ids are checked against a known vocabulary at the start; more as they are read.
constexpr std::int64_t kSearchedIds = 1 << 25;
constexpr std::string_view kMoreTokens = "; model.vocabulary sets their number";

void check_vocabulary(const std::vector<std::int64_t>& ids, std::int64_t vocabulary,
                      const std::string& name, std::int64_t sample) {
  for (const std::int64_t id : ids) {
    if (id >= 0 && id < vocabulary) continue;
    refuse(name, ": sample ", sample, " has ",
           id < 0 ? "a token id that is negative or no whole number" : concat("the token id ", id),
           ", but token ids go from 0 to ", vocabulary - 1, kMoreTokens);
  }
}

/// Cuts the tokens into samples so that each but the first is a target exactly once.
class Windows : public Source {
 public:
  Windows(Tokens tokens, const Signature& signature)
      : tokens_(std::move(tokens)), length_(signature.input[0]), vocabulary_(signature.outputs) {
    if (tokens_.size() < 2)
      refuse(tokens_.name(), " has too little text: ", counted(tokens_.size(), "token"));
    if (tokens_.row_size() > length_ + 1) {
      refuse(tokens_.name(), " has rows of ", tokens_.row_size(),
             " tokens, but data.sequence_length = ", length_, " allows ", length_ + 1);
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
    check_vocabulary(window, vocabulary_, tokens_.name(), index);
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
  std::int64_t vocabulary_;
};

/// Texts to continue: the lines of files, or the rows of an array. A long one keeps its end.
class Prompts : public Source {
 public:
  Prompts(Tokens tokens, const Signature& signature, std::shared_ptr<const Tokenizer> tokenizer)
      : tokens_(std::move(tokens)),
        tokenizer_(std::move(tokenizer)),
        length_(signature.input[0]),
        vocabulary_(signature.outputs) {
    if (tokens_.size() == 0) refuse(tokens_.name(), " is empty");
    for (const TextFile& file : tokens_.texts()) {
      if (tokenizer_) detail::require_utf8(file.name, file.text.view(), file.text.view());
      for (std::string_view text = file.text.view(); !text.empty();) {
        text.remove_prefix(lines_.emplace_back(text.substr(0, text.find_first_of("\r\n"))).size());
        if (text.starts_with('\r')) text.remove_prefix(1);
        if (text.starts_with('\n')) text.remove_prefix(1);
      }
      file.text.check();
    }
  }

  std::int64_t size() const override {
    return lines_.empty() ? tokens_.size() / row_size() : std::ssize(lines_);
  }

  std::int64_t read(std::int64_t index, Augmentation /*seed*/, Slot input,
                    Slot /*target*/) const override {
    const std::vector<std::int64_t> prompt = lines_.empty() ? row(index) : line(index);
    check_vocabulary(prompt, vocabulary_, tokens_.name(), index);
    const std::int64_t count = std::min(std::ssize(prompt), length_);
    std::fill_n(std::copy(prompt.end() - count, prompt.end(), std::get<std::int64_t*>(input)),
                length_ - count, 0);
    return count;
  }

  std::optional<std::string> name(std::int64_t index) const override {
    return lines_.empty() ? std::nullopt : std::optional(lines_[index]);
  }

  std::uint64_t fingerprint() const override { return tokens_.fingerprint(); }

 private:
  /// An array of one dimension is one prompt.
  std::int64_t row_size() const {
    const Array& ids = tokens_.ids()[0];
    return ids.shape().size() == 1 ? tokens_.size() : ids.row_size();
  }

  std::vector<std::int64_t> row(std::int64_t index) const {
    std::vector<std::int64_t> ids(row_size());
    tokens_.read(index * row_size(), row_size(), ids.data());
    return ids;
  }

  /// A model needs a token to go on from, so an empty line is its line end.
  std::vector<std::int64_t> line(std::int64_t index) const {
    const std::string_view text = lines_[index].empty() ? std::string_view("\n") : lines_[index];
    if (!tokenizer_) {
      const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
      return {bytes, bytes + text.size()};
    }
    std::vector<std::int64_t> ids = std::move(tokenizer_->encode({&text, 1}).at(0));
    if (ids.empty()) ids.push_back(0);  // Some tokenizers drop white space.
    return ids;
  }

  Tokens tokens_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::vector<std::string> lines_;
  std::int64_t length_;
  std::int64_t vocabulary_;
};

/// The file of a part, such as train.txt or val.npy. Empty if there is none.
Path part_in(const Path& folder, const PartNames& names,
             const std::vector<std::string>& extensions) {
  if (!is_folder(folder)) return {};
  for (const std::string& extension : extensions) {
    for (const std::string& name : names) {
      if (Path file = folder / (name + extension); is_present(file)) return file;
    }
  }
  return {};
}

/// Where the training, validation and test text is; the last two may be empty.
std::vector<Path> find_text_parts(const Path& path) {
  std::vector<std::string> extensions{".npy", ".txt"};
  if (part_in(path, kTrainNames, extensions).empty()) extensions.insert(extensions.begin(), ".bin");
  const Path train = part_in(path, kTrainNames, extensions);
  if (train.empty()) return {path, {}, {}};
  return {train, part_in(path, kValidationNames, extensions),
          part_in(path, kTestNames, extensions)};
}

void note_unused_files(const Path& folder, std::vector<Path> used,
                       std::vector<std::string>& notes) {
  std::erase(used, Path());
  std::vector<Path> others;
  for (const auto& entry : list_folder(folder)) {
    if (std::ranges::count(used, entry.path()) == 0) others.push_back(entry.path());
  }
  if (others.empty()) return;
  notes.push_back(concat("the text of ", short_path(folder), " is taken from ",
                         name_files(used, folder), "; leaving out ", name_files(others, folder)));
}

[[noreturn]] void refuse_bytes(const Tokens& text, const std::string& reason) {
  refuse(text.name(), " would be read as bytes, but ", reason,
         ". Set data.tokenizer, or give token ids in a .bin or .npy file.");
}

/// Whether weights are those of a model of tokens: by the model.json beside them, or else by the
/// size of the vocabulary.
bool are_for_tokens(const Path& weights, std::int64_t vocabulary) {
  const Path saved = (is_folder(weights) ? weights : weights.parent_path()) / "model.json";
  if (is_present(saved) && (is_folder(weights) || weights.stem() == saved.stem())) {
    const Signature signature = Signature::load(saved);
    if (signature.reads_bytes || signature.reads_tokens) return signature.reads_tokens;
  }
  return vocabulary != kByteValues;
}

bool are_the_jobs_own(const Path& weights, const Path& output) {
  std::error_code error;
  return std::filesystem::equivalent(weights, output / "model.safetensors", error) ||
         std::filesystem::equivalent(weights / "..", output / "checkpoints", error);
}

/// Throws unless the job's model is one of bytes.
void check_bytes_fit(const DataContext& context, const Tokens& text, Dataset& data) {
  const Config& config = context.config;
  const std::int64_t vocabulary = config.model.vocabulary.value_or(kByteValues);
  if (vocabulary < kByteValues)
    refuse(text.name(), " is read as bytes, which need a model.vocabulary of at least 256");
  for (const Path* weights : {&config.model.init, &context.weights}) {
    if (weights->empty() || are_the_jobs_own(*weights, config.output.dir)) continue;
    if (!are_for_tokens(*weights, vocabulary)) continue;
    refuse_bytes(text,
                 concat(short_path(*weights), " is a model of ", counted(vocabulary, "token")));
  }
  if (vocabulary == kByteValues) return;
  data.warnings.push_back(concat(text.name(), " is read as bytes, which use 256 of the model's ",
                                 counted(vocabulary, "token"), "; data.tokenizer makes tokens"));
}

/// Returns how large a vocabulary the ids need, or the given one.
std::int64_t check_token_ids(const Tokens& tokens, std::optional<std::int64_t> vocabulary) {
  if (vocabulary && (tokens.size() > kSearchedIds || !tokens.texts().empty())) return *vocabulary;
  const std::int64_t largest =
      check_ids(tokens.ids()[0], vocabulary.value_or(kMaxOutputs), "token id", kMoreTokens);
  return vocabulary.value_or(largest + 1);
}

/// Decides for a model.json that does not say, by the training data if that is still there.
bool was_trained_on_bytes(const Config& config, const Signature& signature) {
  if (signature.outputs < kByteValues) return false;
  if (!is_present(config.data.path)) return signature.outputs == kByteValues;
  if (!config.model.init.empty() && signature.outputs != kByteValues) return false;
  const std::string extension = lower_case(find_text_parts(config.data.path)[0].extension());
  return extension != ".npy" && extension != ".bin";
}

}  // namespace

Dataset open_text(const DataContext& context) {
  const Config& config = context.config;
  Dataset data{{{*config.data.sequence_length}}};
  Signature& signature = data.signature;
  std::optional<std::int64_t> vocabulary = config.model.vocabulary;
  if (context.tokenizer) {
    vocabulary = vocabulary.value_or(context.tokenizer->size());
    signature.tokenizer = context.tokenizer->fingerprint();
  }
  const std::vector<Path> paths = find_text_parts(config.data.path);
  if (paths[0] != config.data.path) note_unused_files(config.data.path, paths, data.warnings);

  std::vector<std::pair<Part*, Tokens>> parts;
  auto path = paths.begin();
  for (Part* part : {&data.train, &data.validation, &data.test}) {
    if (!path->empty()) parts.emplace_back(part, Tokens(*path, config.data, data.warnings));
    ++path;
  }
  const Tokens& train = parts[0].second;
  signature.reads_bytes = train.are_bytes() && !context.tokenizer;
  signature.reads_tokens = !signature.reads_bytes;
  if (signature.reads_bytes) {
    check_bytes_fit(context, train, data);
    vocabulary = vocabulary.value_or(kByteValues);
  }
  for (auto& [part, tokens] : parts) {
    if (context.tokenizer) tokens.tokenize(context);
    if (tokens.are_bytes() && signature.reads_tokens)
      refuse_bytes(tokens, train.name() + " holds token ids");

    signature.outputs = std::max(signature.outputs, check_token_ids(tokens, vocabulary));
  }
  for (auto& [part, tokens] : parts) {
    part->source = std::make_shared<Windows>(std::move(tokens), signature);
  }
  return data;
}

Dataset open_text(const DataContext& context, const Signature& trained, const Path& path,
                  bool labelled) {
  const Config& config = context.config;
  if (trained.input.size() != 1) refuse("the model in output.dir was not trained on text");
  Dataset data{trained};
  Signature& signature = data.signature;
  if (!signature.reads_bytes && !signature.reads_tokens) {
    signature.reads_bytes = was_trained_on_bytes(config, signature);
    signature.reads_tokens = !signature.reads_bytes;
  }
  if (context.tokenizer) {
    const std::string origin = config.document.origin("data.tokenizer");
    if (signature.reads_bytes)
      refuse(origin, ": data.tokenizer is set, but the model was trained on bytes");
    require_trained_tokenizer(context, signature);
  }

  Tokens tokens(path, config.data, data.warnings);
  if (tokens.are_bytes() && signature.reads_tokens && !context.tokenizer)
    refuse_bytes(tokens, "the model was trained on token ids");
  check_token_ids(tokens, signature.outputs);
  if (labelled) {
    if (context.tokenizer) tokens.tokenize(context);
    data.test.source = std::make_shared<Windows>(std::move(tokens), signature);
  } else {
    data.test.source = std::make_shared<Prompts>(std::move(tokens), signature, context.tokenizer);
  }
  return data;
}

}  // namespace allstep::trainer
