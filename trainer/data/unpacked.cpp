#include "trainer/data/unpacked.h"

#include <chrono>

#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

constexpr std::string_view kUnpackedSuffix = ".allstep-unpacked";

}  // namespace

Bytes unpack_once(const Path& folder, std::uint64_t identity, const std::string& name,
                  const std::function<void(const WriteBytes&)>& make) {
  if (folder.empty()) {
    std::string content;
    make([&](std::string_view chunk) { content += chunk; });
    return Bytes(std::move(content));
  }
  const Path unpacked = folder / concat(std::hex, identity, kUnpackedSuffix);
  make_folder(folder);
  File lock = open_to_append(folder / concat(std::hex, identity, ".lock", kUnpackedSuffix));
  if (!lock.lock(std::chrono::minutes(10))) refuse("another process is still unpacking ", name);
  if (!is_present(unpacked)) {
    AtomicFile target = open_to_replace(unpacked);
    make([&](std::string_view chunk) { target.write(chunk); });
    target.commit();
  }
  return Bytes::map(unpacked);
}

void remove_unpacked(const Path& folder) {
  if (!is_folder(folder)) return;
  std::error_code ignored;
  for (const auto& entry : list_folder(folder)) {
    if (entry.path().filename().string().find(kUnpackedSuffix) != std::string::npos) {
      std::filesystem::remove_all(entry.path(), ignored);
    }
  }
  if (!std::filesystem::is_symlink(folder, ignored)) std::filesystem::remove(folder, ignored);
}

}  // namespace allstep::trainer
