#include "trainer/support/bytes.h"

#include <sys/mman.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

#include "trainer/support/file.h"

namespace allstep::trainer {

Bytes::Bytes(std::string content) {
  const auto owned = std::make_shared<const std::string>(std::move(content));
  view_ = *owned;
  owner_ = owned;
}

Bytes Bytes::map(const Path& file) {
  const File opened = File::open(file);
  const std::size_t size = opened.size();
  // A process may hold only so many mappings, and a folder can have more files than that.
  if (size <= 64 << 10) return Bytes(opened.read(0, size));
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, opened.descriptor(), 0);
  if (address == MAP_FAILED) {
    const std::string reason = std::generic_category().message(errno);
    refuse("cannot map ", short_path(file), ": ", reason);
  }
  Bytes bytes;
  bytes.owner_ = std::shared_ptr<void>(address, [size](void* start) { ::munmap(start, size); });
  bytes.view_ = {static_cast<const char*>(address), size};
  return bytes;
}

std::uint64_t fingerprint(std::string_view bytes, std::size_t budget) {
  constexpr std::size_t kBlock = 256 << 10;
  const std::size_t gaps = std::max<std::size_t>(budget / kBlock, 2) - 1;
  const std::size_t stride =
      bytes.size() > kBlock * (gaps + 1) ? (bytes.size() - kBlock) / gaps : kBlock;
  uLong checksum = 0;
  for (std::size_t at = 0; at < bytes.size(); at += stride) {
    const std::string_view block = bytes.substr(at, kBlock);
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(block.data()), block.size());
  }
  return detail::mix(bytes.size(), checksum);
}

}  // namespace allstep::trainer
