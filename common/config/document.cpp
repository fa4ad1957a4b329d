#include "common/config/document.h"

#include <pwd.h>
#include <unistd.h>
#include <utf8.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>

#include "common/config/toml.h"

namespace allstep::detail {
namespace {

namespace fs = std::filesystem;

/// toml++ recurses once for each part of a dotted key, with no limit of its own.
constexpr std::size_t kMaxLineBytes = 4096;

constexpr std::string_view kSyntaxReminder =
    R"(TOML looks like this: name = "sgd", lr = 0.5, flip = true, sizes = [1, 2], path = 'C:\data')";

/// One name as a part of a dotted key.
std::string key_part(std::string_view name) {
  const bool bare = !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
  });
  return bare ? std::string(name) : in_quotes(name);
}

/// Where `wanted` first stands outside the quoted parts of a dotted key.
std::size_t find_unquoted(std::string_view key, char wanted) {
  char quote = 0;
  for (std::size_t at = 0; at < key.size(); ++at) {
    if (quote == 0 && key[at] == wanted) return at;
    if (quote == '"' && key[at] == '\\') {
      ++at;
    } else if (quote != 0 && key[at] == quote) {
      quote = 0;
    } else if (quote == 0 && (key[at] == '"' || key[at] == '\'') &&
               (at == 0 || key[at - 1] == '.')) {
      quote = key[at];
    }
  }
  return std::string_view::npos;
}

/// The names in a dotted key, without their quotes.
std::vector<std::string> names_in(std::string_view key) {
  std::vector<std::string> names;
  for (std::size_t end = 0; end != std::string_view::npos; key.remove_prefix(end + 1)) {
    end = find_unquoted(key, '.');
    const std::string_view part = key.substr(0, end);
    const bool quoted = part.starts_with('"') || part.starts_with('\'');
    const Literal parsed = quoted ? Literal::parse(part) : Literal();
    const auto* name = std::get_if<std::string>(&parsed.content);
    names.emplace_back(name ? *name : part);
  }
  return names;
}

Literal to_literal(const toml::node& node) {
  if (const auto* flag = node.as_boolean()) return {flag->get()};
  if (const auto* integer = node.as_integer()) return {integer->get()};
  if (const auto* number = node.as_floating_point()) return {number->get()};
  if (const auto* text = node.as_string()) return {text->get()};
  if (const auto* table = node.as_table()) {
    Literal::Table fields;
    for (const auto& [name, value] : *table) fields.set(key_part(name.str()), to_literal(value));
    return {std::move(fields)};
  }
  const auto* array = node.as_array();
  if (!array) return {};
  Literal::List items;
  for (const toml::node& item : *array) items.push_back(to_literal(item));
  return {std::move(items)};
}

void flatten(const toml::table& table, const std::string& prefix, const Path& file,
             std::map<std::string, Entry>& entries) {
  const std::string name = short_path(file);
  for (const auto& [part, node] : table) {
    const std::string key = prefix + key_part(part.str());
    if (const auto* inner = node.as_table(); inner && (!inner->empty() || prefix.empty())) {
      flatten(*inner, key + ".", file, entries);
    } else {
      const std::string origin = concat(name, ":", node.source().begin.line);
      entries[key] = {key, to_literal(node), origin, file.parent_path()};
    }
  }
}

/// Unlike split(), keeps empty parts and white space.
std::vector<std::string_view> cut_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

/// A value for each of many features makes a long line, which has no dotted key to go deep.
bool is_list_of_numbers(std::string_view line) {
  const std::size_t opening = line.find('[');
  return opening < kMaxLineBytes &&
         line.find_first_not_of("0123456789+-.e,] \r", opening + 1) == std::string_view::npos &&
         line.substr(0, opening).find('=') != std::string_view::npos;
}

void check_line_lengths(const std::vector<std::string_view>& lines, const std::string& name) {
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].size() > kMaxLineBytes && !is_list_of_numbers(lines[i])) {
      refuse(name, ":", i + 1, ": the line is longer than ", kMaxLineBytes, " bytes");
    }
  }
}

Path expand_home(const std::string& text) {
  if (!text.starts_with('~')) return text;
  const std::size_t slash = std::min(text.find('/'), text.size());
  const std::string user = text.substr(1, slash - 1);
  const char* home = user.empty() ? std::getenv("HOME") : nullptr;
  if (!home) {
    const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
    if (account) home = account->pw_dir;
  }
  return home ? home + text.substr(slash) : text;
}

/// Drops "." and a closing "/". ".." stays, since behind a symbolic link it is not the parent.
Path tidy(const Path& path) {
  Path result;
  for (const Path& part : path) {
    std::error_code error;
    if (part == ".." && fs::is_directory(fs::symlink_status(result, error))) {
      result = result.filename() == ".." ? result / part : result.parent_path();
    } else if (!part.empty() && part != ".") {
      result /= part;
    }
  }
  return result;
}

}  // namespace

std::string in_quotes(std::string_view text) {
  const toml::value<std::string> value(utf8::replace_invalid(text));
  std::ostringstream quoted;
  quoted << toml::toml_formatter(value, toml::format_flags::allow_unicode_strings);
  return std::move(quoted).str();
}

std::string canonical_key(std::string_view key) {
  std::vector<std::string> parts = names_in(key);
  for (std::string& part : parts) part = key_part(part);
  return join(parts, ".");
}

Literal Literal::parse(std::string_view text) {
  try {
    const toml::table table = toml::parse(concat("value = ", text));
    if (table.size() == 1) return to_literal(*table.get("value"));
  } catch (const toml::parse_error&) {  // NOLINT(bugprone-empty-catch): the other forms follow
  }
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (bracketed || contains(text, ",")) {
    if (bracketed) text = text.substr(1, text.size() - 2);
    List items;
    for (const std::string_view item : cut_at(text, ',')) items.push_back(parse(trim(item)));
    return {std::move(items)};
  }
  if (const auto number = to_number<double>(text)) return {*number};
  return {std::string(text)};
}

// toml++ would break a long list into lines, and print 0.1 with 17 digits.
std::string Literal::to_toml() const {
  if (const auto* flag = std::get_if<bool>(&content)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<std::int64_t>(&content)) return std::to_string(*integer);
  if (const auto* number = std::get_if<double>(&content)) return exact_number(*number);
  if (const auto* text = std::get_if<std::string>(&content)) return in_quotes(*text);
  std::vector<std::string> items;
  if (const auto* table = std::get_if<Table>(&content)) {
    for (const std::string& name : table->names) {
      items.push_back(concat(key_part(name), " = ", table->values[items.size()].to_toml()));
    }
    return concat("{", join(items), "}");
  }
  const auto* list = std::get_if<List>(&content);
  if (!list) return "a date";
  items.reserve(list->size());
  for (const Literal& item : *list) items.push_back(item.to_toml());
  return concat("[", join(items), "]");
}

void Literal::Table::set(std::string_view key, Literal value) {
  Literal* field = nullptr;
  for (const std::string& name : names_in(key)) {
    if (field && !std::holds_alternative<Table>(field->content)) field->content = Table{};
    Table& table = field ? std::get<Table>(field->content) : *this;
    const auto place = std::ranges::lower_bound(table.names, name) - table.names.begin();
    if (place == std::ssize(table.names) || table.names[place] != name) {
      table.names.insert(table.names.begin() + place, name);
      table.values.emplace(table.values.begin() + place);
    }
    field = &table.values[place];
  }
  if (field) *field = std::move(value);
}

void Entry::must_be(std::string_view wanted) const {
  refuse(origin, ": ", key, " must be ", wanted, ", not ", bare_text.value_or(value.to_toml()));
}

void Entry::read(bool& result) const {
  if (!std::holds_alternative<bool>(value.content)) must_be("true or false");
  result = std::get<bool>(value.content);
}

void Entry::read(std::int64_t& result) const {
  const auto* number = std::get_if<double>(&value.content);
  if (const auto* integer = std::get_if<std::int64_t>(&value.content)) {
    result = *integer;
  } else if (number && std::abs(*number) <= 0x1p53 && *number == std::floor(*number)) {
    result = static_cast<std::int64_t>(*number);  // As in max_steps = 1e5.
  } else {
    must_be("a whole number");
  }
}

void Entry::read(double& result) const {
  const auto* number = std::get_if<double>(&value.content);
  if (const auto* integer = std::get_if<std::int64_t>(&value.content)) {
    result = static_cast<double>(*integer);
  } else if (number && std::isfinite(*number)) {
    result = *number;
  } else {
    must_be("a number");
  }
}

void Entry::read(std::string& result) const {
  if (!bare_text && !std::holds_alternative<std::string>(value.content)) must_be("text in quotes");
  result = bare_text ? *bare_text : std::get<std::string>(value.content);
}

void Entry::read(Path& result) const {
  std::string text;
  read(text);
  // "data\new" is valid TOML, and holds a line break.
  if (text.empty() || std::ranges::any_of(text, [](unsigned char byte) { return byte < 0x20; })) {
    must_be("a path, with / between its parts");
  }
  result = tidy(folder / expand_home(text));
}

void Entry::read(Numbers& result) const {
  const auto* word = std::get_if<std::string>(&value.content);
  if (word && *word != "auto") must_be(R"(a number, a list of numbers or "auto")");
  result = {.automatic = word != nullptr};
  if (!word) read(result.values);
}

void Entry::read(Literal::Table& result) const {
  if (!std::holds_alternative<Literal::Table>(value.content)) must_be("a table, as in {size = 3}");
  result = std::get<Literal::Table>(value.content);
}

Document Document::load(const Path& file) { return parse(read_text(file, kMaxBytes), file); }

Document Document::parse(std::string_view text, const Path& file) {
  Document document;
  document.file_ = tidy(fs::absolute(file));
  const std::string name = short_path(document.file_);
  const std::vector<std::string_view> lines = cut_at(text, '\n');
  check_line_lengths(lines, name);
  try {
    flatten(toml::parse(text), "", document.file_, document.entries_);
  } catch (const toml::parse_error& error) {
    const auto number = std::clamp<std::size_t>(error.source().begin.line, 1, lines.size());
    refuse(name, ":", number, ": ", error.description(), "\n  ",
           trim(lines[number - 1]).substr(0, 200), "\n", kSyntaxReminder);
  }
  return document;
}

void Document::set(std::string_view assignment) {
  const std::size_t equals = find_unquoted(assignment, '=');
  if (equals == std::string_view::npos) refuse("--set takes section.key=value, not ", assignment);
  const std::string key = canonical_key(trim(assignment.substr(0, equals)));
  const std::string_view text = trim(assignment.substr(equals + 1));
  if (text.empty()) {
    erase(key);
    removed_.push_back(key);
    return;
  }
  if (text.size() > kMaxLineBytes)
    refuse("--set: a value is longer than ", kMaxLineBytes, " bytes");
  Entry entry{key, Literal::parse(text), "--set", fs::current_path()};
  const bool is_quoted = (text.front() == '"' || text.front() == '\'') &&
                         std::holds_alternative<std::string>(entry.value.content);
  if (!is_quoted) entry.bare_text = text;
  put(entry);
}

void Document::put(const Entry& entry) {
  erase(entry.key);
  std::erase_if(entries_, [&](const auto& above) {
    return std::holds_alternative<Literal::Table>(above.second.value.content) &&
           entry.key.starts_with(above.first + ".");
  });
  const auto* table = std::get_if<Literal::Table>(&entry.value.content);
  if (!table || (table->names.empty() && contains(entry.key, "."))) entries_[entry.key] = entry;
  for (std::size_t i = 0; table && i < table->names.size(); ++i) {
    put({concat(entry.key, ".", key_part(table->names[i])), table->values[i], entry.origin,
         entry.folder});
  }
}

void Document::erase(const std::string& key) {
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.first == key || entry.first.starts_with(key + ".");
  });
}

std::optional<Entry> Document::find_table(const std::string& key) const {
  if (const Entry* other = find(key)) return *other;
  std::optional<Entry> found;
  for (const auto& [name, entry] : entries_) {
    if (!name.starts_with(key + ".")) continue;
    if (!found) found = {key, {Literal::Table{}}, entry.origin, entry.folder};
    std::get<Literal::Table>(found->value.content).set(name.substr(key.size() + 1), entry.value);
  }
  return found;
}

const Entry* Document::find(const std::string& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second;
}

std::string Document::origin(const std::string& key) const {
  const std::optional<Entry> entry = find_table(key);
  return entry ? entry->origin : short_path(file_);
}

}  // namespace allstep::detail
