#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

namespace allstep::detail {

/// What a parameter was like when it was laid out. Its elements fill a run of memory.
struct Shape {
  c10::ScalarType type;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::int64_t count;
};

/// Elements of a parameter, in memory order.
struct Slice {
  std::int64_t begin = 0;
  std::int64_t count = 0;

  bool operator==(const Slice&) const = default;
};

/// Where each parameter, or its gradient, lies in one block of memory.
///
/// The block is a row of buckets. A bucket holds one type, and is padded so that it splits into a
/// part per rank at cache lines. A parameter with sparse gradients is left out of the block.
class Layout {
 public:
  struct Bucket {
    c10::ScalarType type;
    std::vector<int> parameters;
    std::size_t offset = 0;  ///< Bytes from the start of the block.
    std::int64_t count = 0;

    std::size_t bytes() const { return count * c10::elementSize(type); }
  };

  /// How large buckets get.
  struct Sizes {
    std::size_t given = 0;  ///< The user's, in bytes. With 0 they are chosen for the link.
    /// Between the GPUs of one host, a collective costs its latency up to several MiB.
    bool fast_link = false;
  };

  /// Places the parameters in `order`, which is the order their gradients are expected in. Those in
  /// `left_out` are trained too, but get no place.
  Layout(std::vector<Shape> shapes, const std::vector<int>& order, Sizes sizes, int ranks,
         std::vector<int> left_out = {});

  const std::vector<Bucket>& buckets() const { return buckets_; }
  std::size_t bytes() const { return bytes_; }
  const Shape& shape(int parameter) const { return shapes_[parameter]; }
  bool has(int parameter) const {
    return parameter < std::ssize(places_) && bucket_of(parameter) >= 0;
  }
  const std::vector<int>& left_out() const { return left_out_; }
  bool leaves_out(int parameter) const {
    return parameter < std::ssize(places_) && places_[parameter].is_left_out;
  }
  /// Whether a parameter's gradients are summed over the ranks, in a bucket or not.
  bool covers(int parameter) const { return has(parameter) || leaves_out(parameter); }
  int bucket_of(int parameter) const { return places_[parameter].bucket; }

  /// Elements from the start of its bucket to a parameter.
  std::int64_t begin_of(int parameter) const { return places_[parameter].begin; }
  /// Bytes from the start of the block to an element of a parameter.
  std::size_t offset_of(int parameter, std::int64_t element = 0) const;
  /// What falls in a rank's part of the parameter's bucket.
  Slice slice_of(int parameter, int rank) const;

  bool has_half_gradients() const;
  /// Whether both have the same parameters in each bucket, in whatever order.
  bool groups_like(const Layout& other) const;

 private:
  struct Place {
    int bucket = -1;
    std::int64_t begin = 0;  ///< Elements from the start of the bucket.
    bool is_left_out = false;
  };

  void fill_buckets(const std::vector<int>& order, Sizes sizes);

  std::vector<Shape> shapes_;
  int ranks_;
  std::vector<Bucket> buckets_;
  std::vector<Place> places_;
  std::vector<int> left_out_;
  std::size_t bytes_ = 0;
};

}  // namespace allstep::detail
