#include "runtime/kernels/fingerprints.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <random>
#include <span>
#include <utility>

#include "runtime/kernels/simd.h"

namespace allstep::detail {
namespace {

constexpr std::int64_t kRowBytes = 1024;
constexpr std::int64_t kSmallestPart = 64;
/// Bounds the device's temporary memory, which is five times this.
constexpr std::int64_t kChunkBytes = std::int64_t{16} << 20;
constexpr std::uint64_t kOdd = 0xbf58476d1ce4e5b9;

std::int64_t units_in(std::int64_t count, std::int64_t unit) { return (count + unit - 1) / unit; }

std::span<const std::byte> bytes_in(const at::Tensor& tensor, Window window) {
  const auto all = static_cast<std::int64_t>(tensor.nbytes());
  if (all == 0) return {};
  const std::int64_t part = units_in(all, window.parts * kSmallestPart) * kSmallestPart;
  const std::int64_t begin = window.turn % units_in(all, part) * part;
  return {static_cast<const std::byte*>(tensor.const_data_ptr()) + begin,
          static_cast<std::size_t>(std::min(part, all - begin))};
}

/// An odd one for each 32-bit word of a row.
at::Tensor row_multipliers(at::Device device) {
  const at::Tensor multipliers = at::empty({kRowBytes / 4}, at::kLong);
  std::mt19937_64 engine;
  std::generate_n(multipliers.data_ptr<std::int64_t>(), multipliers.numel(),
                  [&] { return static_cast<std::int64_t>(engine() | 1); });
  return multipliers.to(device, at::kLong, /*non_blocking=*/true);
}

at::Tensor as_tensor(std::span<const std::byte> bytes, at::Device device) {
  return at::for_blob(const_cast<std::byte*>(bytes.data()), {std::ssize(bytes)})
      .options(at::dtype(at::kByte).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace

Fingerprints::Fingerprints(const std::vector<at::Tensor>& tensors, Window window)
    : hashes_(tensors.size()) {
  at::Tensor padding;
  at::Tensor multipliers;
  std::vector<at::Tensor> pieces;
  std::vector<Rows> rows;
  std::int64_t gathered = 0;
  const auto send = [&] {
    const at::Tensor words = at::cat(std::exchange(pieces, {})).view(at::kInt);
    if (!multipliers.defined()) multipliers = row_multipliers(words.device());
    chunks_.push_back({std::exchange(rows, {}),
                       Readback(words.view({-1, kRowBytes / 4}).mul(multipliers).sum(1))});
    gathered = 0;
  };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const at::Device device = tensors[index].device();
    std::span<const std::byte> rest = bytes_in(tensors[index], window);
    if (device.is_cpu()) {
      hashes_[index] = fingerprint(rest.data(), rest.size());
      continue;
    }
    while (!rest.empty()) {
      const std::int64_t bytes = std::min<std::int64_t>(std::ssize(rest), kChunkBytes - gathered);
      const std::int64_t count = units_in(bytes, kRowBytes);
      pieces.push_back(as_tensor(rest.first(bytes), device));
      if (bytes < count * kRowBytes) {
        if (!padding.defined()) padding = at::zeros({kRowBytes}, pieces.back().options());
        pieces.push_back(padding.narrow(0, 0, count * kRowBytes - bytes));
      }
      rows.push_back({index, count});
      rest = rest.subspan(bytes);
      gathered += count * kRowBytes;
      if (gathered == kChunkBytes) send();
    }
  }
  if (gathered > 0) send();
}

const std::vector<std::uint64_t>& Fingerprints::each() {
  for (const Chunk& chunk : std::exchange(chunks_, {})) {
    const auto* sums = chunk.sums.get().const_data_ptr<std::int64_t>();
    for (const auto& [tensor, count] : chunk.rows) {
      hashes_[tensor] = hashes_[tensor] * kOdd + fingerprint(sums, count * sizeof *sums);
      sums += count;
    }
  }
  return hashes_;
}

std::uint64_t Fingerprints::of_all() {
  const std::vector<std::uint64_t>& hashes = each();
  return fingerprint(hashes.data(), hashes.size() * sizeof(std::uint64_t));
}

}  // namespace allstep::detail
