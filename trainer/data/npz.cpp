#include "trainer/data/npz.h"

#include <zip.h>

#include <utility>

#include "common/checksum.h"
#include "common/file_kind.h"
#include "common/hash.h"

namespace allstep::trainer {
namespace {

/// A larger array that is stored uncompressed would have to be read for its checksum alone.
constexpr std::uint64_t kVerifiedBytes = 256 << 20;

using ZipMember = std::unique_ptr<zip_file_t, decltype(&zip_fclose)>;

}  // namespace

Npz::Npz(std::string name, Bytes file)
    : name_(std::move(name)),
      file_(std::move(file)),
      source_(zip_source_buffer_create(file_.view().data(), file_.view().size(), 0, nullptr)),
      archive_(zip_open_from_source(source_, ZIP_RDONLY, nullptr), zip_discard) {
  if (!archive_) zip_source_free(source_);
  if (!file_.view().starts_with("PK")) detail::refuse_kind(name_, file_.view(), "a .npz file");
  require_sound(archive_ != nullptr);
  for (std::uint64_t i = 0; const char* entry = zip_get_name(archive_.get(), i, 0); ++i) {
    const std::string_view member = entry;
    if (member.ends_with(".npy") && !member.starts_with("__MACOSX/"))
      keys_.emplace_back(member.substr(0, member.rfind('.')));
  }
  if (keys_.empty()) refuse(name_, " is a zip archive without .npy files in it");
}

Array Npz::open(const std::string& key, const Path& unpack_folder) const {
  const std::string name = keys_.size() == 1 ? name_ : concat(name_, "[", in_quotes(key), "]");
  zip_stat_t member;
  require_sound(zip_stat(archive_.get(), (key + ".npy").c_str(), 0, &member) == 0);
  if (member.encryption_method != ZIP_EM_NONE) refuse(name_, " is encrypted");
  const std::string_view packed = stored_bytes(member.index, member.comp_size);
  if (member.comp_method == ZIP_CM_STORE) {
    require_sound(packed.size() > kVerifiedBytes || detail::checksum(packed) == member.crc);
    return parse_npy(name, file_.part(packed));
  }
  if (member.comp_method != ZIP_CM_DEFLATE) {
    refuse(name_, " is compressed in another way than deflate; save it with numpy.savez");
  }
  if (std::cmp_greater(member.size, kMaxUnpackedBytes)) {
    refuse(name, " unpacks to more than 16 GiB; save it with numpy.savez, which does not compress");
  }
  const Bytes content =
      unpack_once(std::cmp_less(member.size, kSharedBytes) ? Path() : unpack_folder,
                  detail::mix(fingerprint(packed, 0), member.crc), name,
                  [&](const WriteBytes& write) { inflate(member.index, member.size, write); });
  return parse_npy(name, content.made_from(file_));
}

void Npz::require_sound(bool is_sound) const {
  file_.check();
  if (!is_sound) refuse(name_, " is cut off or damaged; download or copy it again");
}

// libzip does not say where a member's data lies, but reading its first byte moves the source
// there.
std::string_view Npz::stored_bytes(std::uint64_t index, std::uint64_t count) const {
  const ZipMember member(zip_fopen_index(archive_.get(), index, ZIP_FL_COMPRESSED), zip_fclose);
  char first = 0;
  require_sound(member && zip_fread(member.get(), &first, 1) == 1);
  const std::string_view bytes = file_.view().substr(zip_source_tell(source_) - 1, count);
  require_sound(bytes.size() == count && bytes.starts_with(first));
  return bytes;
}

void Npz::inflate(std::uint64_t index, std::uint64_t bytes, const WriteBytes& write) const {
  const ZipMember member(zip_fopen_index(archive_.get(), index, 0), zip_fclose);
  require_sound(member != nullptr);
  std::string buffer(std::min<std::uint64_t>(bytes + 1, 1 << 20), '\0');
  // The read that meets the end fails if the size or the checksum is wrong.
  while (const std::int64_t count = zip_fread(member.get(), buffer.data(), buffer.size())) {
    require_sound(count > 0 && std::cmp_less_equal(count, bytes));
    write(std::string_view(buffer).substr(0, count));
    bytes -= count;
  }
}

}  // namespace allstep::trainer
