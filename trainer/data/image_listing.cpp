#include "trainer/data/image_listing.h"

#include <algorithm>
#include <array>
#include <map>

#include "common/hash.h"
#include "common/wire.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// The formats that we cannot read are here too: such a file is a bad one, not a stray one.
constexpr std::array<std::string_view, 13> kExtensions{".jpg",  ".jpeg", ".jpe",  ".jfif", ".png",
                                                       ".bmp",  ".gif",  ".webp", ".tif",  ".tiff",
                                                       ".heic", ".avif", ".jxl"};

/// Collective. The pictures below each of `parts` of a folder, which the ranks share out.
std::vector<std::vector<Picture>> list_parts(const DataContext& context, const Path& folder,
                                             const std::vector<Path>& parts) {
  std::uint64_t names = 0;
  for (const Path& part : parts) {
    names = detail::stable_hash(part.lexically_relative(folder).string() + "/", names);
  }
  std::string mine = detail::wire::pack(names);
  for (std::size_t part = context.rank; part < parts.size(); part += context.ranks) {
    for (const Path& file : list_files(parts[part])) {
      if (!is_picture(file)) continue;
      std::error_code error;  // Reading the file reports it.
      mine += detail::wire::pack(part, file.lexically_relative(folder).string(),
                                 std::filesystem::file_size(file, error));
    }
  }
  const std::vector<std::string> lists = context.pool({mine});
  std::vector<std::vector<Picture>> pictures(parts.size());
  for (std::size_t rank = 1; rank < lists.size(); ++rank) {
    if (lists[rank].compare(0, sizeof names, lists[0], 0, sizeof names) == 0) continue;
    refuse("the ranks see different data: ", short_path(folder),
           " has other subfolders on rank 0 than on rank ", rank);
  }
  for (const std::string& list : lists) {
    for (detail::wire::Reader in(std::string_view(list).substr(sizeof names)); in.more();) {
      std::vector<Picture>& of_part = pictures.at(in.number<std::size_t>());
      of_part.push_back({.name = in.text(), .bytes = in.number<std::uintmax_t>()});
    }
  }
  return pictures;
}

}  // namespace

bool is_picture(const Path& file) {
  return std::ranges::count(kExtensions, lower_case(file.extension())) > 0;
}

Listing list_classes(const DataContext& context, const Path& folder,
                     std::vector<std::string>& classes, bool learn,
                     std::vector<std::string>& warnings) {
  std::vector<Path> subfolders;
  std::int64_t loose = 0;
  for (const auto& entry : list_folder(folder)) {
    std::error_code error;
    if (entry.is_directory(error)) {
      subfolders.push_back(entry.path());
    } else if (is_picture(entry.path())) {
      ++loose;
    }
  }
  std::map<std::string, std::int64_t> labels;
  for (const std::string& name : classes) labels.emplace(name, labels.size());
  Listing listing{folder};
  auto subfolder = subfolders.begin();
  for (std::vector<Picture>& pictures : list_parts(context, folder, subfolders)) {
    const Path& path = *subfolder++;
    const std::string name = path.filename();
    if (pictures.empty()) {
      warnings.push_back(concat(short_path(path), " has no images, and is left out"));
      continue;
    }
    if (learn && labels.emplace(name, classes.size()).second) classes.push_back(name);
    const auto label = labels.find(name);
    if (label == labels.end()) {
      refuse(short_path(path), " is no class of the training data; the nearest is ",
             nearest(name, classes));
    }
    for (Picture& picture : pictures) {
      listing.pictures.emplace_back(std::move(picture)).label = label->second;
    }
  }
  if (loose > 0) {
    warnings.push_back(concat("leaving out ", counted(loose, "image"), " in ", short_path(folder),
                              " outside any class's subfolder"));
  }
  return listing;
}

Listing list_unlabelled(const DataContext& context, const Path& path) {
  if (!is_folder(path)) return {path.parent_path(), {{path.filename()}}};
  return {path, std::move(list_parts(context, path, {path})[0])};
}

}  // namespace allstep::trainer
