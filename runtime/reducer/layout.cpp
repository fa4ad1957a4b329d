#include "runtime/reducer/layout.h"

#include <algorithm>
#include <map>

namespace allstep::detail {
namespace {

constexpr std::int64_t kCacheLine = 64;
// A small first bucket starts the communication early.
constexpr std::size_t kFirstBucketBytes = std::size_t{1} << 20;

std::int64_t round_up(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

}  // namespace

Layout::Layout(std::vector<Shape> shapes, const std::vector<int>& order, std::size_t bucket_bytes,
               int ranks)
    : shapes_(std::move(shapes)), ranks_(ranks), places_(shapes_.size()) {
  fill_buckets(order, bucket_bytes);
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    Bucket& bucket = buckets_[index];
    const auto per_line = static_cast<std::int64_t>(kCacheLine / c10::elementSize(bucket.type));
    for (const int parameter : bucket.parameters) {
      places_[parameter] = {index, bucket.count};
      bucket.count += round_up(shapes_[parameter].count, per_line);
    }
    bucket.count = round_up(std::max<std::int64_t>(bucket.count, 1), per_line * ranks);
    bucket.offset = bytes_;
    bytes_ += bucket.count * c10::elementSize(bucket.type);
  }
}

void Layout::fill_buckets(const std::vector<int>& order, std::size_t bucket_bytes) {
  struct Open {
    std::size_t bucket;
    std::size_t bytes = 0;
  };
  std::map<c10::ScalarType, Open> open;
  std::vector<std::size_t> position(shapes_.size());
  for (std::size_t next = 0; next < order.size(); ++next) {
    const Shape& shape = shapes_[order[next]];
    position[order[next]] = next;
    const auto [entry, is_new] = open.try_emplace(shape.type, Open{buckets_.size()});
    if (is_new) buckets_.push_back({shape.type});
    auto& [bucket, bytes] = entry->second;
    buckets_[bucket].parameters.push_back(order[next]);
    bytes += shape.count * c10::elementSize(shape.type);
    if (bytes >= (bucket == 0 ? std::min(bucket_bytes, kFirstBucketBytes) : bucket_bytes)) {
      open.erase(entry);
    }
  }
  // A bucket can leave when its last gradient is in.
  std::ranges::sort(buckets_, {},
                    [&](const Bucket& bucket) { return position[bucket.parameters.back()]; });
}

std::size_t Layout::offset_of(int parameter, std::int64_t element) const {
  const Place& place = places_[parameter];
  const Bucket& bucket = buckets_[place.bucket];
  return bucket.offset + (place.begin + element) * c10::elementSize(bucket.type);
}

Slice Layout::slice_of(int parameter, int rank) const {
  const Place& place = places_[parameter];
  const std::int64_t part = buckets_[place.bucket].count / ranks_;
  const auto boundary = [&](int next_rank) {
    return std::clamp<std::int64_t>(next_rank * part - place.begin, 0, shapes_[parameter].count);
  };
  return {boundary(rank), boundary(rank + 1) - boundary(rank)};
}

bool Layout::groups_like(const Layout& other) const {
  return std::ranges::equal(places_, other.places_, {}, &Place::bucket, &Place::bucket);
}

}  // namespace allstep::detail
