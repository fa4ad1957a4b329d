#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "trainer/report/text.h"

namespace allstep::trainer {

/// A TOML value. std::monostate stands for the kinds that no key takes: dates, and tables in lists.
struct Literal {
  using List = std::vector<Literal>;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, List> content;

  std::string to_toml() const;
};

/// One key's value, with where it came from.
struct Entry {
  std::string key;
  Literal value;
  /// "job.toml:12" or "--set".
  std::string origin;
  /// Where a relative path starts.
  Path folder;
  /// The text after "=" in --set, if it was not in quotes: "007" stays text for a key that takes
  /// it.
  std::optional<std::string> bare_text;

  /// Each throws an InputError if the value has another type.
  void read(bool& result) const;
  void read(std::int64_t& result) const;
  void read(double& result) const;
  void read(std::string& result) const;
  void read(Path& result) const;

  /// A single value reads as a list of one.
  template <typename T>
  void read(std::vector<T>& result) const {
    const auto* list = std::get_if<Literal::List>(&value.content);
    result.assign(list ? list->size() : 1, T{});
    if (!list) return read(result[0]);
    for (std::size_t i = 0; i < list->size(); ++i) {
      Entry{concat("each item of ", key), (*list)[i], origin, folder}.read(result[i]);
    }
  }

  template <typename T>
  void read(std::optional<T>& result) const {
    read(result.emplace());
  }

  /// Throws "job.toml:12: train.epochs must be <wanted>, not <value>".
  [[noreturn]] void must_be(std::string_view wanted) const;
};

/// A config file as a flat map of dotted keys, with --set applied. It knows no key by name.
class Document {
 public:
  static constexpr std::int64_t kMaxBytes = 1 << 20;

  Document() = default;
  static Document load(const Path& file);
  /// `file` names the text in messages, and its folder is where relative paths start.
  static Document parse(std::string_view text, const Path& file);

  /// Applies "section.key=value". An empty value removes the key.
  void set(std::string_view assignment);

  const Entry* find(const std::string& key) const;
  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// The keys that --set removed.
  const std::vector<std::string>& removed() const { return removed_; }
  const Path& file() const { return file_; }

  /// Where the key was set, or the file's name if it was not.
  std::string origin(const std::string& key) const;

 private:
  Path file_;
  std::map<std::string, Entry> entries_;
  std::vector<std::string> removed_;
};

}  // namespace allstep::trainer
