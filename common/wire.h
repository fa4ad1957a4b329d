#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

// Numbers travel in the machine's byte order, and text after its length as 64 bits.
namespace allstep::detail::wire {

template <typename Field>
void append(std::string& bytes, const Field& field) {
  if constexpr (std::is_arithmetic_v<Field> || std::is_enum_v<Field>) {
    bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
  } else {
    const std::string_view text = field;
    append(bytes, std::uint64_t{text.size()});
    bytes += text;
  }
}

template <typename... Fields>
std::string pack(const Fields&... fields) {
  std::string bytes;
  (append(bytes, fields), ...);
  return bytes;
}

/// Reads what pack() wrote. Past the end it yields zeros and empty text, and is no longer ok().
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename Number>
  Number number() {
    Number value{};
    const std::string_view bytes = take(sizeof value);
    if (ok_) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view view() { return take(number<std::uint64_t>()); }
  std::string text() { return std::string(view()); }

  bool ok() const { return ok_; }
  std::string_view rest() const { return rest_; }

  /// Whether another field follows.
  bool more() const { return ok_ && !rest_.empty(); }

 private:
  std::string_view take(std::size_t count) {
    ok_ = ok_ && count <= rest_.size();
    if (!ok_) return {};
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace allstep::detail::wire
