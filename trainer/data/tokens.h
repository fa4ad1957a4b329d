#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/data/dataset.h"

namespace allstep::trainer {

struct TextFile {
  std::string name;
  Bytes text;  ///< Without a byte order mark.
};

/// What a path holds for a model of text: files of text laid end to end, or ids.
class Tokens {
 public:
  /// Adds to `notes` what a folder's text was taken from.
  Tokens(const Path& path, const DataConfig& config, std::vector<std::string>& notes);

  /// Turns text into ids.
  void tokenize(const DataContext& context);

  const std::string& name() const { return name_; }
  /// Whether the tokens are the bytes of texts().
  bool are_bytes() const { return ids_.empty(); }
  const std::vector<TextFile>& texts() const { return texts_; }
  const std::vector<Array>& ids() const { return ids_; }
  std::int64_t size() const { return starts_.back(); }
  /// The tokens in a row, if the file sets the samples apart; else 0.
  std::int64_t row_size() const;

  /// In an array with rows, only whole rows can be read.
  void read(std::int64_t first, std::int64_t count, std::int64_t* out) const;
  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  void add_file(const Path& path, const DataConfig& config);
  void add_text(const Path& path, const Bytes& file);
  void add_folder(const Path& folder, std::vector<std::string>& notes);
  void count_tokens();

  std::string name_;
  std::vector<TextFile> texts_;
  std::vector<Array> ids_;
  /// Where each of the arrays begins, or else each of the texts.
  std::vector<std::int64_t> starts_;
  std::uint64_t fingerprint_ = 0;
};

/// "input.txt, prepare.py, a.md and 30 more .md files": so that the odd ones among many show.
std::string name_files(const std::vector<Path>& files, const Path& folder);

/// The ids of the texts, in pieces that the ranks of a host share out and then all map.
std::vector<Array> encode_texts(const DataContext& context, const std::string& name,
                                const std::vector<TextFile>& texts);

}  // namespace allstep::trainer
