#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/user_file.h"

// A job's config file, as both the launcher and the trainer read it.
namespace allstep::detail {

/// The text as a TOML string in double quotes. A byte that is not UTF-8 becomes U+FFFD.
std::string in_quotes(std::string_view text);

/// A dotted key in the one spelling that a Document uses: in quotes just the parts that need them.
std::string canonical_key(std::string_view key);

/// A TOML value. std::monostate stands for dates and times, which no key takes.
struct Literal {
  using List = std::vector<Literal>;
  struct Table {
    std::vector<std::string> names;  ///< Sorted.
    List values;

    /// Makes the tables on the way to a dotted key, in place of any other value there.
    void set(std::string_view key, Literal value);
  };
  std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Table> content;

  /// Reads TOML, or else what people type in a shell: .5, a,b and words without quotes.
  static Literal parse(std::string_view text);
  std::string to_toml() const;
};

/// A list of numbers, or "auto".
struct Numbers {
  std::vector<double> values;
  bool automatic = false;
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

  /// Every read() throws an InputError if the value has another type.
  void read(bool& result) const;
  void read(std::int64_t& result) const;
  void read(double& result) const;
  void read(std::string& result) const;
  void read(Path& result) const;
  void read(Numbers& result) const;
  void read(Literal::Table& result) const;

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

/// A config file as a flat map of canonical keys, with --set applied. It knows no key by name. A
/// table is an entry only if it is empty, and no section.
class Document {
 public:
  static constexpr std::int64_t kMaxBytes = 1 << 20;

  Document() = default;
  static Document load(const Path& file);
  /// `file` names the text in messages, and its folder is where relative paths start.
  static Document parse(std::string_view text, const Path& file);

  /// Applies "section.key=value". An empty value removes the key.
  void set(std::string_view assignment);
  /// Replaces the entry's key, and all below it.
  void put(const Entry& entry);
  void erase(const std::string& key);

  const Entry* find(const std::string& key) const;
  /// The entry of `key`, or else all those below it as one table.
  std::optional<Entry> find_table(const std::string& key) const;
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

}  // namespace allstep::detail
