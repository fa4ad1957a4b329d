#pragma once

#include <set>
#include <string>
#include <utility>

namespace allstep {

namespace detail {
class Document;
}

/// The config's [task] table, after --set. A key that the task has not asked for by the time it is
/// constructed is reported as misspelt.
///
/// T is bool, std::int64_t, double, std::string, std::filesystem::path, or a std::vector of
/// std::int64_t, double or std::string. A relative path starts where the built-in keys' paths do.
class Settings {
 public:
  explicit Settings(const detail::Document& document) : document_(document) {}

  /// Throws an InputError if the key is absent or has another type.
  template <typename T>
  T get(const std::string& key);

  template <typename T>
  T get(const std::string& key, T fallback) {
    return has(key) ? get<T>(key) : std::move(fallback);
  }

  bool has(const std::string& key);

  /// Throws an InputError for a key that was never asked for. The trainer calls this.
  void reject_unread() const;
  /// The keys that were read as paths, which may differ between hosts. The trainer calls this.
  const std::set<std::string>& paths() const { return paths_; }

 private:
  const detail::Document& document_;
  std::set<std::string> asked_;
  std::set<std::string> paths_;
};

}  // namespace allstep
