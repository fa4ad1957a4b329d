#include <zlib.h>

#include <functional>

#include "common/hash.h"
#include "trainer/data/array.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::string_view kUnpackedSuffix = ".allstep-unpacked";
constexpr std::string_view kLockName = "lock";
constexpr std::int64_t kChunkBytes = 1 << 20;
constexpr std::int64_t kMaxUnpackedBytes = std::int64_t{16} << 30;
/// No deflate stream is denser than this.
constexpr std::int64_t kBestCompression = 1032;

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
      refuse(name, " is not an IDX file");
  }
  if (std::ssize(bytes) < header.bytes) refuse(name, " is cut off within its header");
  for (std::int64_t at = 4; at < header.bytes; at += 4) {
    std::int64_t& size = header.shape.emplace_back(0);
    for (int i = 0; i < 4; ++i) size = size << 8 | byte(at + i);
  }
  return header;
}

/// Unpacks no more than the IDX header announces, whatever the stream holds.
void unpack(const Path& file, std::int64_t packed_bytes,
            const std::function<void(std::string_view)>& write) {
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

  if (unpack_folder.empty() || std::ssize(packed) < kChunkBytes) {
    std::string content;
    unpack(file, std::ssize(packed), [&](std::string_view chunk) { content += chunk; });
    return parse_idx(name, Bytes(std::move(content)));
  }
  // A gzip file ends with the checksum of its content, so a few blocks tell two files apart.
  const std::uint64_t identity =
      detail::stable_hash(packed.substr(packed.size() - 8), fingerprint(packed, 0));
  const Path unpacked = unpack_folder / concat(std::hex, identity, kUnpackedSuffix);
  make_folder(unpack_folder);
  File lock = open_to_append(unpack_folder / concat(kLockName, kUnpackedSuffix));
  if (!lock.lock(std::chrono::minutes(10))) refuse("another process is still unpacking ", name);
  if (!is_present(unpacked)) {
    AtomicFile target = open_to_replace(unpacked);
    unpack(file, std::ssize(packed), [&](std::string_view chunk) { target.write(chunk); });
    target.commit();
  }
  return parse_idx(name, Bytes::map(unpacked));
}

void remove_unpacked(const Path& unpack_folder) {
  if (!is_folder(unpack_folder)) return;
  std::error_code ignored;
  for (const auto& entry : list_folder(unpack_folder)) {
    if (entry.path().filename().string().find(kUnpackedSuffix) != std::string::npos) {
      std::filesystem::remove(entry.path(), ignored);
    }
  }
  std::filesystem::remove(unpack_folder, ignored);
}

}  // namespace allstep::trainer
