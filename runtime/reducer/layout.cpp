#include "runtime/reducer/layout.h"

#include <algorithm>
#include <map>

namespace allstep::detail {
namespace {

constexpr std::int64_t kCacheLine = 64;
constexpr std::size_t kMebibyte = std::size_t{1} << 20;
constexpr std::size_t kChosenBuckets = 16;

/// The bounds of a bucket's chosen size. Only the last ones get half as large as `small`.
struct SizeRange {
  std::size_t small;
  std::size_t large;
};
constexpr SizeRange kOrdinaryLink{kMebibyte, 25 * kMebibyte};
constexpr SizeRange kFastLink{16 * kMebibyte, 128 * kMebibyte};

/// What follows the last gradient cannot hide behind backward, so the buckets shrink towards the
/// end. Before that they are a small part of all, and so keep a slow link busy.
std::size_t chosen_bucket_bytes(std::size_t all, std::size_t left, SizeRange range) {
  const std::size_t usual = std::clamp(all / kChosenBuckets, range.small, range.large);
  return std::clamp(left / 2, range.small / 2, usual);
}

std::int64_t round_up(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

}  // namespace

Layout::Layout(std::vector<Shape> shapes, const std::vector<int>& order, Sizes sizes, int ranks,
               std::vector<int> left_out)
    : shapes_(std::move(shapes)),
      ranks_(ranks),
      places_(shapes_.size()),
      left_out_(std::move(left_out)) {
  for (const int parameter : left_out_) places_[parameter].is_left_out = true;
  fill_buckets(order, sizes);
  for (int index = 0; index < std::ssize(buckets_); ++index) {
    Bucket& bucket = buckets_[index];
    const auto per_line = static_cast<std::int64_t>(kCacheLine / c10::elementSize(bucket.type));
    for (const int parameter : bucket.parameters) {
      places_[parameter] = {index, bucket.count};
      bucket.count += round_up(shapes_[parameter].count, per_line);
    }
    // Each part of the last bucket has room for the FiniteFlags.
    const std::int64_t least = index + 1 == std::ssize(buckets_) ? ranks * ranks : 1;
    bucket.count = round_up(std::max(bucket.count, least), per_line * ranks);
    bucket.offset = bytes_;
    bytes_ += bucket.bytes();
  }
}

void Layout::fill_buckets(const std::vector<int>& order, Sizes sizes) {
  struct Open {
    std::size_t bucket;
    std::size_t full_at;
    std::size_t bytes = 0;
  };
  const auto bytes_of = [&](int parameter) {
    return shapes_[parameter].count * c10::elementSize(shapes_[parameter].type);
  };
  std::size_t all = 0;
  for (const int parameter : order) all += bytes_of(parameter);
  const SizeRange range = sizes.fast_link ? kFastLink : kOrdinaryLink;
  const std::size_t bucket_bytes = sizes.given == 0 && ranks_ == 1 ? range.large : sizes.given;
  const bool chooses = bucket_bytes == 0;

  std::map<c10::ScalarType, Open> open;
  std::vector<std::size_t> position(shapes_.size());
  for (std::size_t next = 0, left = all; next < order.size(); ++next) {
    const c10::ScalarType type = shapes_[order[next]].type;
    const std::size_t bytes = bytes_of(order[next]);
    position[order[next]] = next;
    // What is worth sending does not wait for a large tensor, such as the embedding.
    if (const auto entry = open.find(type); chooses && entry != open.end() &&
                                            entry->second.bytes >= entry->second.full_at / 4 &&
                                            bytes > entry->second.full_at) {
      open.erase(entry);
    }
    if (!open.contains(type)) {
      std::size_t full_at = chooses ? chosen_bucket_bytes(all, left, range) : bucket_bytes;
      // A small first bucket starts the communication early.
      if (buckets_.empty()) full_at = sizes.given > 0 ? std::min(full_at, kMebibyte) : range.small;
      // That one may have closed early, with too little to keep a slow link busy.
      if (chooses && all - left < kMebibyte) full_at = std::min(full_at, range.small);
      open.emplace(type, Open{buckets_.size(), full_at});
      buckets_.push_back({type});
    }
    Open& filling = open.at(type);
    buckets_[filling.bucket].parameters.push_back(order[next]);
    filling.bytes += bytes;
    left -= bytes;
    if (filling.bytes >= filling.full_at) open.erase(type);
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

bool Layout::has_half_gradients() const {
  const auto is_half = [](const auto& of) { return c10::elementSize(of.type) == 2; };
  return std::ranges::any_of(buckets_, is_half) ||
         std::ranges::any_of(left_out_, [&](int parameter) { return is_half(shapes_[parameter]); });
}

bool Layout::groups_like(const Layout& other) const {
  return std::ranges::equal(places_, other.places_, {}, &Place::bucket, &Place::bucket);
}

}  // namespace allstep::detail
