#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace allstep::trainer {

/// What data.tokenizer names. Any thread may call it.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// The ids of each text, which is UTF-8, without added special tokens.
  virtual std::vector<std::vector<std::int64_t>> encode(
      std::span<const std::string_view> texts) const = 0;
  virtual std::string decode(std::span<const std::int64_t> ids) const = 0;
  /// The largest id + 1.
  virtual std::int64_t size() const = 0;
  /// Differs between tokenizers, but not between copies of one.
  virtual std::uint64_t fingerprint() const = 0;
};

}  // namespace allstep::trainer
