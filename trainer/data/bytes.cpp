#include "trainer/data/bytes.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/hash.h"
#include "trainer/data/file_watch.h"
#include "trainer/report/files.h"

namespace allstep::trainer {

Bytes::Bytes(std::string content)
    : content_(std::make_shared<const std::string>(std::move(content))) {
  view_ = *content_;
}

Bytes Bytes::map(const Path& file) {
  const File opened = open_to_read(file);
  auto watch = std::make_shared<const FileWatch>(opened);
  const std::size_t size = opened.size();
  // A process may hold only so many mappings, and a folder can have more files than that.
  if (size <= 64 << 10) {
    Bytes bytes(opened.read(0, size));
    bytes.copied_file_ = std::move(watch);
    return bytes;
  }
  Bytes bytes;
  bytes.mapping_ = std::make_shared<const GuardedMapping>(opened);
  bytes.mapped_file_ = std::move(watch);
  bytes.view_ = bytes.mapping_->bytes();
  return bytes;
}

Bytes Bytes::part(std::string_view view) const {
  Bytes bytes = *this;
  bytes.view_ = view;
  return bytes;
}

Bytes Bytes::made_from(const Bytes& source) const {
  Bytes bytes = *this;
  bytes.copied_file_ = source.copied_file_ ? source.copied_file_ : source.mapped_file_;
  return bytes;
}

void Bytes::check() const {
  using enum FileWatch::State;
  if (mapping_) {
    const FileWatch::State state = mapped_file_->state();
    if (state == Changed || mapping_->lost()) mapped_file_->refuse_change();
    if (state == Replaced) mapped_file_->warn();
  }
  if (copied_file_ && copied_file_->state() != Same) copied_file_->warn();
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
