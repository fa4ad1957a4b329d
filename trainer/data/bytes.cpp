#include "trainer/data/bytes.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/hash.h"
#include "trainer/report/files.h"

namespace allstep::trainer {

Bytes::Bytes(std::string content) {
  const auto owned = std::make_shared<const std::string>(std::move(content));
  view_ = *owned;
  owner_ = owned;
}

Bytes Bytes::map(const Path& file) {
  const File opened = open_to_read(file);
  const std::size_t size = opened.size();
  // A process may hold only so many mappings, and a folder can have more files than that.
  if (size <= 64 << 10) return Bytes(opened.read(0, size));
  const auto mapped =
      std::make_shared<detail::MappedFile>(opened, detail::MappedFile::Access::ReadOnly);
  Bytes bytes;
  bytes.owner_ = mapped;
  bytes.view_ = mapped->bytes();
  return bytes;
}

std::uint64_t fingerprint(std::string_view bytes, std::size_t budget) {
  constexpr std::size_t kBlock = 256 << 10;
  const std::size_t gaps = std::max<std::size_t>(budget / kBlock, 2) - 1;
  const std::size_t stride =
      bytes.size() > kBlock * (gaps + 1) ? (bytes.size() - kBlock) / gaps : kBlock;
  std::uint32_t checksum = 0;
  for (std::size_t at = 0; at < bytes.size(); at += stride) {
    checksum = detail::checksum(bytes.substr(at, kBlock), checksum);
  }
  return detail::mix(bytes.size(), checksum);
}

}  // namespace allstep::trainer
