#include <zlib.h>

#include <memory>

#include "common/file_kind.h"
#include "common/hash.h"
#include "trainer/data/array.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::int64_t kChunkBytes = 1 << 20;

Array::Header parse_header(const std::string& name, std::string_view bytes) {
  const auto byte = [&](std::size_t at) { return static_cast<unsigned char>(bytes[at]); };
  if (bytes.size() < 4) refuse(name, " is cut off: it has ", counted(bytes.size(), "byte"));
  Array::Header header{.bytes = 4 + 4 * byte(3)};
  switch (byte(0) == 0 && byte(1) == 0 ? byte(2) : 0) {
    case 0x08:
      header.type = {'u', 1, true};
      break;
    case 0x09:
      header.type = {'i', 1, true};
      break;
    case 0x0b:
      header.type = {'i', 2, true};
      break;
    case 0x0c:
      header.type = {'i', 4, true};
      break;
    case 0x0d:
      header.type = {'f', 4, true};
      break;
    case 0x0e:
      header.type = {'f', 8, true};
      break;
    default:
      detail::refuse_kind(name, bytes, "an IDX file");
  }
  if (std::ssize(bytes) < header.bytes) refuse(name, " is cut off within its header");
  for (std::int64_t at = 4; at < header.bytes; at += 4) {
    std::int64_t& size = header.shape.emplace_back(0);
    for (int i = 0; i < 4; ++i) size = size << 8 | byte(at + i);
  }
  return header;
}

/// Unpacks no more than the IDX header announces, whatever the stream holds.
void unpack(const Path& file, std::int64_t packed_bytes, const WriteBytes& write) {
  const std::string name = short_path(file);
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzopen(file.c_str(), "rbe"), gzclose);
  if (!stream) refuse("cannot open ", name);
  std::string buffer(kChunkBytes, '\0');
  const auto next_chunk = [&] {
    const int size = gzread(stream.get(), buffer.data(), buffer.size());
    int status = Z_OK;
    gzerror(stream.get(), &status);
    if (status == Z_BUF_ERROR) refuse(name, " is cut off; download or copy it again");
    if (status != Z_OK) refuse(name, " is damaged; download or copy it again");
    return std::string_view(buffer.data(), size);
  };

  std::string_view chunk = next_chunk();
  const Array::Header header = parse_header(name, chunk);
  std::int64_t left = header.file_bytes(name);
  if (left / kBestCompression > packed_bytes) {
    refuse(name, " is cut off: it is too short for the shape ", shape_text(header.shape));
  }
  if (left > kMaxUnpackedBytes) refuse(name, " unpacks to more than 16 GiB; unpack it with gunzip");
  for (; !chunk.empty(); chunk = next_chunk()) {
    left -= std::ssize(chunk);
    if (left < 0) refuse(name, " holds more than its shape ", shape_text(header.shape), " takes");
    write(chunk);
  }
  if (left > 0)
    refuse(name, " is cut off: it is too short for the shape ", shape_text(header.shape));
}

}  // namespace

Array parse_idx(const std::string& name, const Bytes& file) {
  return {name, file, parse_header(name, file.view())};
}

Array open_idx(const Path& file, const Path& unpack_folder) {
  const std::string name = short_path(file);
  const Bytes bytes = Bytes::map(file);
  const std::string_view packed = bytes.view();
  if (!packed.starts_with(kGzipMagic)) return parse_idx(name, bytes);

  const bool shared = std::ssize(packed) >= kSharedBytes;
  // A gzip file ends with the checksum of its content, so a few blocks tell two files apart.
  const std::uint64_t identity =
      shared ? detail::stable_hash(packed.substr(packed.size() - 8), fingerprint(packed, 0)) : 0;
  const Bytes content =
      unpack_once(shared ? unpack_folder : Path(), identity, name,
                  [&](const WriteBytes& write) { unpack(file, std::ssize(packed), write); });
  return parse_idx(name, content.made_from(bytes));
}

}  // namespace allstep::trainer
