#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// The binary format of all that allstep's processes tell each other.
//
// A number is its bytes, least significant first. Text and lists follow their length, whose type is
// `Length`: c10d's store fixes it at 64 bits, and the launchers' greeting at 32. A record is its
// fields in order.
namespace allstep::detail::wire {

static_assert(std::endian::native == std::endian::little);

template <typename Field>
concept Number = std::is_arithmetic_v<Field> || std::is_enum_v<Field>;

/// A struct whose static fields() ties its members together.
template <typename Field>
concept Record = requires(Field& record) { Field::fields(record); };

template <typename Length = std::uint64_t, typename Field>
void append(std::string& bytes, const Field& field) {
  if constexpr (Number<Field>) {
    bytes.append(reinterpret_cast<const char*>(&field), sizeof field);
  } else if constexpr (Record<Field>) {
    std::apply([&](const auto&... part) { (append<Length>(bytes, part), ...); },
               Field::fields(field));
  } else if constexpr (std::is_convertible_v<Field, std::string_view>) {
    const std::string_view text = field;
    append(bytes, static_cast<Length>(text.size()));
    bytes += text;
  } else {
    append(bytes, static_cast<Length>(field.size()));
    for (const auto& item : field) append<Length>(bytes, item);
  }
}

template <typename Length = std::uint64_t, typename... Fields>
std::string pack(const Fields&... fields) {
  std::string bytes;
  (append<Length>(bytes, fields), ...);
  return bytes;
}

/// Reads what pack() wrote. Past the end it yields zeros and empty text, and is no longer ok().
template <typename Length>
class BasicReader {
 public:
  explicit BasicReader(std::string_view bytes) : rest_(bytes) {}

  template <Number Field>
  Field number() {
    Field value{};
    const std::string_view bytes = take(sizeof value);
    if constexpr (std::is_same_v<Field, bool>) ok_ = ok_ && (bytes[0] & ~1) == 0;
    if (ok_) std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view view() { return take(number<Length>()); }
  std::string text() { return std::string(view()); }

  template <Record Field>
  Field record() {
    Field value;
    std::apply([&](auto&... part) { (read(part), ...); }, Field::fields(value));
    return value;
  }

  bool ok() const { return ok_; }
  std::string_view rest() const { return rest_; }

  /// Whether another field follows.
  bool more() const { return ok_ && !rest_.empty(); }

 private:
  template <Number Field>
  void read(Field& field) {
    field = number<Field>();
  }

  void read(std::string& field) { field = view(); }

  template <typename Item>
  void read(std::vector<Item>& list) {
    for (auto count = number<Length>(); ok_ && count > 0; --count) read(list.emplace_back());
  }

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

using Reader = BasicReader<std::uint64_t>;

}  // namespace allstep::detail::wire
