#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "trainer/report/text.h"

namespace allstep::trainer {

class FileWatch;
class GuardedMapping;

/// Read-only bytes, in memory or mapped from a file. Copies share them.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::string content);
  /// All ranks of a host share the pages of a mapped file. A small one is read instead.
  static Bytes map(const Path& file);

  std::string_view view() const { return view_; }
  /// The part `view` of these bytes.
  Bytes part(std::string_view view) const;
  /// A copy of these bytes, whose check() also warns of a change to the file of `source`.
  Bytes made_from(const Bytes& source) const;

  /// Call it after reading. Throws an InputError if the file has changed under its mapping, and
  /// warns if it has changed in a way that does not reach these bytes.
  void check() const;

 private:
  std::string_view view_;
  std::shared_ptr<const std::string> content_;
  std::shared_ptr<const GuardedMapping> mapping_;
  std::shared_ptr<const FileWatch> mapped_file_;
  std::shared_ptr<const FileWatch> copied_file_;
};

/// A hash of the size and content. Beyond `budget` bytes it reads only that many, evenly spread.
std::uint64_t fingerprint(std::string_view bytes, std::size_t budget = std::size_t{64} << 20);

}  // namespace allstep::trainer
