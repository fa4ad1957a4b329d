#include "trainer/data/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

namespace allstep::trainer {
namespace {

struct Half {
  std::uint16_t bits;

  explicit operator double() const {
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    double size =
        std::ldexp(exponent == 0 ? fraction : fraction + 1024, std::max(exponent, 1) - 25);
    if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
    return bits >> 15 ? -size : size;
  }
};

/// Calls `action` with a value of the C++ type that stores such elements. False if there is none.
template <typename Action>
bool with_stored_type(ElementType type, const Action& action) {
  const auto first_that_fits = [&](auto... stored) {
    return ((std::cmp_equal(sizeof(stored), type.bytes) && (action(stored), true)) || ...);
  };
  switch (type.kind) {
    case 'b':
      return first_that_fits(std::uint8_t{});
    case 'u':
      return first_that_fits(std::uint8_t{}, std::uint16_t{}, std::uint32_t{}, std::uint64_t{});
    case 'i':
      return first_that_fits(std::int8_t{}, std::int16_t{}, std::int32_t{}, std::int64_t{});
    case 'f':
      return first_that_fits(Half{}, 0.0F, 0.0, 0.0L);
    default:
      return false;
  }
}

template <typename Stored, typename Number>
Number convert(const char* element, bool swap) {
  std::array<char, sizeof(Stored)> bytes;
  std::memcpy(bytes.data(), element, bytes.size());
  if (swap) std::ranges::reverse(bytes);
  Stored stored;
  std::memcpy(&stored, bytes.data(), bytes.size());
  return static_cast<Number>(static_cast<double>(stored));
}

/// Where the `index`th element of a row, counted in C order, lies in a Fortran-ordered array.
std::int64_t fortran_position(const Shape& shape, std::int64_t row, std::int64_t index) {
  std::int64_t position = 0;
  for (std::size_t dim = shape.size() - 1; dim > 0; --dim) {
    position = position * shape[dim] + index % shape[dim];
    index /= shape[dim];
  }
  return position * shape[0] + row;
}

}  // namespace

std::int64_t count_elements(const Shape& shape) {
  constexpr std::int64_t kMost = std::int64_t{1} << 50;
  std::int64_t bound = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || size > kMost / bound) return -1;
    bound *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bound;
}

bool ElementType::supported() const {
  return with_stored_type(*this, [](auto) {});
}

std::int64_t Array::Header::file_bytes(const std::string& name) const {
  if (shape.empty()) refuse(name, " holds a single number, not an array");
  const std::int64_t elements = count_elements(shape);
  if (elements < 0) refuse(name, " is damaged: it claims the shape ", shape_text(shape));
  return bytes + elements * type.bytes;
}

Array::Array(std::string name, Bytes file, Header header)
    : name_(std::move(name)), file_(std::move(file)), header_(std::move(header)) {
  const std::int64_t wanted = header_.file_bytes(name_);
  const std::int64_t size = std::ssize(file_.view());
  if (size != wanted) {
    refuse(name_, size < wanted ? " is cut off" : " holds more than one array", ": it has ",
           counted(size, "byte"), ", and the shape ", shape_text(shape()), " takes ",
           grouped_number(wanted));
  }
  row_size_ = count_elements(row_shape());
}

template <typename Number>
void Array::read(std::int64_t first_row, std::int64_t count, Number* out) const {
  const char* elements = file_.view().data() + header_.bytes;
  const bool swap = type().big_endian != (std::endian::native == std::endian::big);
  const std::int64_t total = count * row_size_;
  with_stored_type(type(), [&]<typename Stored>(Stored) {
    const char* first = elements + first_row * row_size_ * sizeof(Stored);
    if (header_.fortran_order) {
      for (std::int64_t i = 0; i < total; ++i) {
        const std::int64_t at = fortran_position(shape(), first_row + i / row_size_, i % row_size_);
        out[i] = convert<Stored, Number>(elements + at * sizeof(Stored), swap);
      }
    } else if (std::is_same_v<Stored, Number> && !swap) {
      std::copy_n(first, total * sizeof(Stored), reinterpret_cast<char*>(out));
    } else {
      for (std::int64_t i = 0; i < total; ++i) {
        out[i] = convert<Stored, Number>(first + i * sizeof(Stored), swap);
      }
    }
  });
  file_.check();
}

template <typename Number>
void Array::read_scaled(std::int64_t row, Number* out) const {
  const bool scaled = type().kind == 'u' && type().bytes == 1;
  if (!scaled || header_.fortran_order) {
    read(row, 1, out);
    if (scaled) std::for_each_n(out, row_size_, [](Number& value) { value /= 255; });
    return;
  }
  static constexpr auto kScaled = [] {
    std::array<Number, 256> table{};
    for (int value = 0; value < 256; ++value) table[value] = static_cast<Number>(value) / 255;
    return table;
  }();
  const std::string_view bytes = file_.view().substr(header_.bytes + row * row_size_, row_size_);
  std::ranges::transform(bytes, out, [](unsigned char byte) { return kScaled[byte]; });
  file_.check();
}

template void Array::read(std::int64_t, std::int64_t, float*) const;
template void Array::read(std::int64_t, std::int64_t, double*) const;
template void Array::read_scaled(std::int64_t, float*) const;
template void Array::read_scaled(std::int64_t, double*) const;

}  // namespace allstep::trainer
