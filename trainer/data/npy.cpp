#include <algorithm>
#include <bit>
#include <charconv>

#include "common/file_kind.h"
#include "trainer/data/array.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kMaxHeaderBytes = 1 << 16;
constexpr std::size_t kMaxDimensions = 64;

/// Reads the Python dict that describes the array.
class HeaderParser {
 public:
  HeaderParser(const std::string& name, std::string_view text) : name_(name), rest_(text) {}

  Array::Header parse() {
    Array::Header header;
    unsigned seen = 0;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        header.type = element_type();
        seen |= 1;
      } else if (key == "fortran_order") {
        header.fortran_order = accept("True");
        if (!header.fortran_order) expect("False");
        seen |= 2;
      } else if (key == "shape") {
        header.shape = shape();
        seen |= 4;
      } else {
        damaged();
      }
      accept(",");
    }
    if (seen != 7) damaged();
    return header;
  }

 private:
  [[noreturn]] void damaged() const { refuse(name_, " has a damaged .npy header"); }

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) damaged();
  }

  std::string_view quoted() {
    const char quote = accept("'") ? '\'' : accept("\"") ? '"' : '\0';
    const std::size_t end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) damaged();
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  Shape shape() {
    Shape sizes;
    expect("(");
    while (!accept(")")) {
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), sizes.emplace_back());
      if (error != std::errc() || sizes.size() > kMaxDimensions) damaged();
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // Python 2 wrote this.
      accept(",");
    }
    return sizes;
  }

  ElementType element_type() {
    if (accept("["))
      refuse(name_, " holds records with named fields; save a plain array of numbers");
    const std::string_view text = quoted();
    if (text.size() < 2 || std::string_view("<>|=").find(text[0]) == std::string_view::npos)
      damaged();
    ElementType type{text[1], 0,
                     text[0] == '=' ? std::endian::native == std::endian::big : text[0] == '>'};
    std::from_chars(text.data() + 2, text.data() + text.size(), type.bytes);
    if (type.supported()) return type;
    if (type.kind == 'O') refuse(name_, " holds pickled Python objects; save an array of numbers");
    if (type.kind == 'U' || type.kind == 'S')
      refuse(name_, " holds text; save an array of numbers");
    if (type.kind == 'c') {
      refuse(name_, " holds complex numbers; save their real and imaginary parts as features");
    }
    refuse(name_, " has the dtype ", in_quotes(text.substr(0, 20)), ", which is not a number");
  }

  const std::string& name_;
  std::string_view rest_;
};

}  // namespace

Array parse_npy(const std::string& name, const Bytes& file) {
  const std::string_view bytes = file.view();
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size())))
    detail::refuse_kind(name, bytes, "a .npy file");
  if (bytes.size() < 12) refuse(name, " is cut off: it has ", counted(bytes.size(), "byte"));
  const int version = static_cast<unsigned char>(bytes[6]);
  if (version < 1 || version > 3) refuse(name, " has the unknown .npy version ", version);

  const std::size_t start = version == 1 ? 10 : 12;
  std::size_t length = 0;
  for (std::size_t at = start - 1; at >= 8; --at) {
    length = length << 8 | static_cast<unsigned char>(bytes[at]);
  }
  if (length > kMaxHeaderBytes) {
    refuse(name, " has a header of ", counted(length, "byte"), "; the limit is ",
           grouped_number(kMaxHeaderBytes));
  }
  if (start + length > bytes.size()) refuse(name, " is cut off within its header");
  Array::Header header = HeaderParser(name, bytes.substr(start, length)).parse();
  header.bytes = start + length;
  return {name, file, std::move(header)};
}

}  // namespace allstep::trainer
