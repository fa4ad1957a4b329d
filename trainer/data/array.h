#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/bytes.h"
#include "trainer/data/unpacked.h"

namespace allstep::trainer {

using Shape = std::vector<std::int64_t>;

/// The product of the sizes, or -1 if it is more than 2^50.
std::int64_t count_elements(const Shape& shape);

struct ElementType {
  /// As in NumPy: 'b' boolean, 'i' signed, 'u' unsigned, 'f' floating point.
  char kind = 'u';
  int bytes = 1;
  bool big_endian = false;

  bool supported() const;
};

/// Numbers as a file stores them. The first dimension counts the rows.
class Array {
 public:
  struct Header {
    ElementType type;
    Shape shape;
    bool fortran_order = false;
    std::int64_t bytes = 0;  ///< Where the elements begin.

    /// The size of a file with this header. Throws for one that no file can have.
    std::int64_t file_bytes(const std::string& name) const;
  };

  /// Throws an InputError unless `file` is as long as the header says. `name` is for messages.
  Array(std::string name, Bytes file, Header header);

  const std::string& name() const { return name_; }
  const Bytes& file() const { return file_; }
  const Shape& shape() const { return header_.shape; }
  ElementType type() const { return header_.type; }
  std::int64_t rows() const { return header_.shape[0]; }
  Shape row_shape() const { return {shape().begin() + 1, shape().end()}; }
  std::int64_t row_size() const { return row_size_; }

  /// Converts `count` rows, in C order. Number is float or double. Throws if the file has changed.
  template <typename Number>
  void read(std::int64_t first_row, std::int64_t count, Number* out) const;
  /// Converts one row of a model's input. uint8 is divided by 255.
  template <typename Number>
  void read_scaled(std::int64_t row, Number* out) const;

  std::uint64_t fingerprint() const { return trainer::fingerprint(file_.view()); }

 private:
  std::string name_;
  Bytes file_;
  Header header_;
  std::int64_t row_size_ = 0;
};

Array parse_npy(const std::string& name, const Bytes& file);
Array parse_idx(const std::string& name, const Bytes& file);

/// Opens an IDX file, plain or compressed. The latter goes through unpack_once().
Array open_idx(const Path& file, const Path& unpack_folder);

}  // namespace allstep::trainer
