#include "collectives/messages/codec.h"

#include <allstep/error.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <new>

#include "collectives/messages/byte_planes.h"
#include "common/text.h"

namespace allstep::detail::messages {
namespace {

std::size_t checked_zstd(std::size_t result) {
  if (ZSTD_isError(result) == 0) return result;
  throw Error(concat("zstd cannot compress a message: ", ZSTD_getErrorName(result)));
}

std::size_t planes_in(std::size_t bytes, std::size_t width) {
  return bytes % width == 0 ? width : 1;
}

}  // namespace

struct Codec::Contexts {
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> compression{ZSTD_createCCtx(),
                                                                   ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decompression{ZSTD_createDCtx(),
                                                                     ZSTD_freeDCtx};
};

Codec::Codec() : contexts_(std::make_unique<Contexts>()) {
  if (!contexts_->compression || !contexts_->decompression) throw std::bad_alloc();
  ZSTD_CCtx* const context = contexts_->compression.get();
  checked_zstd(ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, 1));
  // Exponents repeat only by chance, and such matches take more time and more bits than Huffman's
  // code alone. With the smallest table and the longest matches zstd finds little but runs.
  checked_zstd(ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 6));
  checked_zstd(ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7));
}

Codec::~Codec() = default;

std::optional<std::size_t> Codec::compress(std::span<const std::byte> data, std::size_t width,
                                           std::span<std::byte> room) {
  const std::size_t planes = planes_in(data.size(), width);
  const std::size_t count = data.size() / planes;
  std::byte* const split = planes_for(data.size());
  split_planes(data, planes, split);
  std::size_t filled = 0;
  for (std::size_t plane = 0; plane < planes; ++plane) {
    const std::size_t result = ZSTD_compress2(contexts_->compression.get(), room.data() + filled,
                                              room.size() - filled, split + plane * count, count);
    if (ZSTD_getErrorCode(result) == ZSTD_error_dstSize_tooSmall) return std::nullopt;
    filled += checked_zstd(result);
  }
  return filled;
}

bool Codec::decompress(std::span<const std::byte> compressed, std::size_t width,
                       std::span<std::byte> data) {
  std::byte* const split = planes_for(data.size());
  // One call reads all the frames. It writes no more than fits, whatever their headers claim.
  const std::size_t result = ZSTD_decompressDCtx(contexts_->decompression.get(), split, data.size(),
                                                 compressed.data(), compressed.size());
  if (result != data.size()) return false;
  join_planes(split, planes_in(data.size(), width), data);
  return true;
}

std::byte* Codec::planes_for(std::size_t bytes) {
  if (planes_.size() < bytes) planes_.resize(bytes);
  return planes_.data();
}

}  // namespace allstep::detail::messages
