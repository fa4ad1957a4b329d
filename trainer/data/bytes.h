#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "trainer/report/text.h"

namespace allstep::trainer {

/// Read-only bytes, in memory or mapped from a file. Copies share them.
class Bytes {
 public:
  Bytes() = default;
  explicit Bytes(std::string content);
  /// All ranks of a host share the pages of a mapped file. A small one is read instead.
  static Bytes map(const Path& file);

  std::string_view view() const { return view_; }

 private:
  std::shared_ptr<const void> owner_;
  std::string_view view_;
};

/// A hash of the size and content. Beyond `budget` bytes it reads only that many, evenly spread.
std::uint64_t fingerprint(std::string_view bytes, std::size_t budget = std::size_t{64} << 20);

}  // namespace allstep::trainer
