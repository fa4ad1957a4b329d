#include "trainer/data/npz.h"

#include <zlib.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "common/checksum.h"
#include "common/hash.h"
#include "trainer/data/file_kind.h"

// The offsets are those of PKWARE's APPNOTE.TXT.
namespace allstep::trainer {
namespace {

constexpr std::uint64_t kStored = 0;
constexpr std::uint64_t kDeflated = 8;
/// In a field of 32 bits: the value is among the Zip64 extras.
constexpr std::uint64_t kInZip64 = 0xffffffff;
/// A larger array that is stored as it is would have to be read for its checksum alone.
constexpr std::uint64_t kVerifiedBytes = 256 << 20;

}  // namespace

Npz::Npz(std::string name, Bytes file) : name_(std::move(name)), file_(std::move(file)) {
  const std::string_view bytes = file_.view();
  if (!bytes.starts_with("PK")) refuse_kind(name_, bytes, "a .npz file");
  // A comment of up to 64 KiB may follow the last record.
  const std::size_t tail = bytes.size() - std::min<std::size_t>(bytes.size(), 22 + 65535);
  const std::size_t found = bytes.substr(tail).rfind("PK\x05\x06");
  if (found == std::string_view::npos) refuse(name_, " is cut off; download or copy it again");
  const std::uint64_t end = tail + found;
  std::uint64_t count = number(end + 10, 2);
  std::uint64_t at = number(end + 16, 4);
  if (end >= 20 && span(end - 20, 4) == "PK\x06\x07") {
    const std::uint64_t wide_end = number(end - 12, 8);
    if (span(wide_end, 4) != "PK\x06\x06") damaged();
    count = number(wide_end + 32, 8);
    at = number(wide_end + 48, 8);
  }
  for (; count > 0; --count) at = add_member(at);
  if (members_.empty()) refuse(name_, " is a zip archive without .npy files in it");
}

std::vector<std::string> Npz::keys() const {
  std::vector<std::string> keys(members_.size());
  std::ranges::transform(members_, keys.begin(), &Member::key);
  return keys;
}

Array Npz::open(const std::string& key, const Path& unpack_folder) const {
  const Member& member = *std::ranges::find(members_, key, &Member::key);
  const std::string name = members_.size() == 1 ? name_ : concat(name_, "[", in_quotes(key), "]");
  if ((member.flags & 1) != 0) refuse(name_, " is encrypted");
  if (span(member.offset, 4) != "PK\x03\x04") damaged();
  const std::string_view packed =
      span(member.offset + 30 + number(member.offset + 26, 2) + number(member.offset + 28, 2),
           member.packed_bytes);
  if (member.method == kStored) {
    if (packed.size() <= kVerifiedBytes && detail::checksum(packed) != member.checksum) damaged();
    return parse_npy(name, file_.part(packed));
  }
  if (member.method != kDeflated) {
    refuse(name_, " is compressed in another way than deflate; save it with numpy.savez");
  }
  if (member.bytes / kBestCompression > packed.size()) damaged();
  if (std::cmp_greater(member.bytes, kMaxUnpackedBytes)) {
    refuse(name, " unpacks to more than 16 GiB; save it with numpy.savez, which does not compress");
  }
  const Bytes content =
      unpack_once(std::cmp_less(member.bytes, kSharedBytes) ? Path() : unpack_folder,
                  detail::mix(fingerprint(packed, 0), member.checksum), name,
                  [&](const WriteBytes& write) { decompress(member, packed, write); });
  return parse_npy(name, content.made_from(file_));
}

void Npz::damaged() const { refuse(name_, " is damaged; download or copy it again"); }

std::string_view Npz::span(std::uint64_t at, std::uint64_t bytes) const {
  const std::string_view all = file_.view();
  if (at > all.size() || bytes > all.size() - at) damaged();
  return all.substr(at, bytes);
}

std::uint64_t Npz::number(std::uint64_t at, int bytes) const {
  const std::string_view digits = span(at, bytes);
  std::uint64_t value = 0;
  while (bytes-- > 0) value = value << 8 | static_cast<unsigned char>(digits[bytes]);
  return value;
}

std::uint64_t Npz::add_member(std::uint64_t at) {
  if (span(at, 4) != "PK\x01\x02") damaged();
  const std::string_view name = span(at + 46, number(at + 28, 2));
  Member member{.key = std::string(name.substr(0, name.rfind('.'))),
                .flags = number(at + 8, 2),
                .method = number(at + 10, 2),
                .checksum = number(at + 16, 4),
                .packed_bytes = number(at + 20, 4),
                .bytes = number(at + 24, 4),
                .offset = number(at + 42, 4)};
  const std::uint64_t extras = at + 46 + name.size();
  const std::uint64_t extras_end = extras + number(at + 30, 2);
  for (std::uint64_t extra = extras; extra + 4 <= extras_end; extra += 4 + number(extra + 2, 2)) {
    if (number(extra, 2) != 1) continue;
    std::uint64_t next = extra + 4;
    for (std::uint64_t* field : {&member.bytes, &member.packed_bytes, &member.offset}) {
      if (*field != kInZip64) continue;
      *field = number(next, 8);
      next += 8;
    }
  }
  if (name.ends_with(".npy") && !name.starts_with("__MACOSX/"))
    members_.push_back(std::move(member));
  return extras_end + number(at + 32, 2);
}

void Npz::decompress(const Member& member, std::string_view packed, const WriteBytes& write) const {
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) refuse("no memory is left to unpack ", name_);
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> ending(&stream, inflateEnd);
  std::string buffer(std::min<std::uint64_t>(member.bytes + 1, 1 << 20), '\0');
  std::uint64_t bytes = 0;
  std::uint32_t checksum = 0;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    if (stream.avail_in == 0) {
      stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
      stream.avail_in = std::min<std::size_t>(packed.size(), 1 << 20);
      packed.remove_prefix(stream.avail_in);
    }
    stream.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream.avail_out = buffer.size();
    status = inflate(&stream, Z_NO_FLUSH);
    file_.check();
    const std::string_view chunk(buffer.data(), buffer.size() - stream.avail_out);
    bytes += chunk.size();
    if ((status != Z_OK && status != Z_STREAM_END) || bytes > member.bytes) damaged();
    checksum = detail::checksum(chunk, checksum);
    write(chunk);
  }
  if (bytes != member.bytes || checksum != member.checksum) damaged();
}

}  // namespace allstep::trainer
