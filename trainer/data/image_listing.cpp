#include "trainer/data/image_listing.h"

#include <utf8.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>

#include "common/hash.h"
#include "common/wire.h"
#include "trainer/data/image.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

/// The formats that we cannot read are here too: such a file is a bad one, not a stray one.
constexpr std::array<std::string_view, 13> kExtensions{".jpg",  ".jpeg", ".jpe",  ".jfif", ".png",
                                                       ".bmp",  ".gif",  ".webp", ".tif",  ".tiff",
                                                       ".heic", ".avif", ".jxl"};

/// Rarer formats, which may as well be masks or a camera's originals beside the pictures.
constexpr std::array<std::string_view, 30> kOtherExtensions{
    ".apng", ".arw",  ".cr2", ".cr3", ".dcm", ".dds", ".dib", ".dng", ".exr", ".fits",
    ".hdr",  ".heif", ".ico", ".j2k", ".jp2", ".jpx", ".nef", ".orf", ".pam", ".pbm",
    ".pcx",  ".pfm",  ".pgm", ".pnm", ".ppm", ".psd", ".qoi", ".raf", ".svg", ".tga"};

/// How many files with each extension are left out, though they may be images.
using OtherImages = std::map<std::string, std::int64_t>;

/// Empty also for a name such as "scan 1.2", whose last part names no format.
std::string extension_of(const Path& file) {
  const std::string extension = lower_case(file.extension());
  const bool names_format = extension.size() > 1 && std::isalpha(extension[1] & 0xff) != 0;
  return names_format ? extension : "";
}

bool begins_as_image(const Path& file) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(file, error)) return false;
  const std::string start = detail::try_read_file(file, kPngMagic.size()).value_or("");
  return start.starts_with(kJpegMagic) || start.starts_with(kPngMagic);
}

/// For a file that is no picture. One such as a.png.bak is more likely a copy than a sample.
void count_if_other_image(const Path& file, OtherImages& others) {
  const std::string extension = extension_of(file);
  if (extension.empty() || std::ranges::count(kOtherExtensions, extension) > 0 ||
      begins_as_image(file)) {
    ++others[extension];
  }
}

/// A folder's name as UTF-8, with `\xe9` for such a byte, so that model.json can hold it.
std::string class_name(const Path& folder) {
  const std::string bytes = folder.filename();
  std::string name;
  for (auto rest = bytes.begin(); rest != bytes.end();) {
    const auto invalid = utf8::find_invalid(rest, bytes.end());
    name.append(rest, invalid);
    if (invalid == bytes.end()) break;
    name += concat("\\x", std::hex, *invalid & 0xff);
    rest = invalid + 1;
  }
  return name;
}

void warn_of(const OtherImages& others, const Path& folder, std::vector<std::string>& warnings) {
  std::vector<std::string> counts;
  counts.reserve(others.size());
  for (const auto& [extension, count] : others) {
    counts.push_back(extension.empty() ? counted(count, "file") + " without an extension"
                                       : counted(count, extension + " file"));
  }
  if (counts.empty()) return;
  warnings.push_back(concat("leaving out ", join(counts), " in ", short_path(folder),
                            "; only JPEG and PNG images are read, with such an extension or none"));
}

/// Collective. The pictures below each of `parts` of a folder, which the ranks share out.
std::vector<std::vector<Picture>> list_parts(const DataContext& context, const Path& folder,
                                             const std::vector<Path>& parts, OtherImages& others) {
  std::uint64_t names = 0;
  for (const Path& part : parts) {
    names = detail::stable_hash(part.lexically_relative(folder).string() + "/", names);
  }
  std::string listed;
  OtherImages my_others;
  for (std::size_t part = context.rank; part < parts.size(); part += context.ranks) {
    for (const Path& file : list_files(parts[part])) {
      if (!is_picture(file) || (context.first_rules && extension_of(file).empty())) {
        count_if_other_image(file, my_others);
        continue;
      }
      const Picture picture = describe_picture(file, file.lexically_relative(folder));
      listed += detail::wire::pack(part, picture.name, picture.bytes,
                                   picture.modified.time_since_epoch().count());
    }
  }
  std::string mine = detail::wire::pack(names, my_others.size());
  for (const auto& [extension, count] : my_others) mine += detail::wire::pack(extension, count);
  mine += listed;
  const std::vector<std::string> lists = context.pool({mine});
  std::vector<std::vector<Picture>> pictures(parts.size());
  for (std::size_t rank = 1; rank < lists.size(); ++rank) {
    if (lists[rank].compare(0, sizeof names, lists[0], 0, sizeof names) == 0) continue;
    refuse("the ranks see different data: ", short_path(folder),
           " has other subfolders on rank 0 than on rank ", rank);
  }
  for (const std::string& list : lists) {
    using Time = std::filesystem::file_time_type;
    detail::wire::Reader in(std::string_view(list).substr(sizeof names));
    for (auto left = in.number<std::size_t>(); left > 0; --left) {
      std::int64_t& count = others[in.text()];
      count += in.number<std::int64_t>();
    }
    while (in.more()) {
      std::vector<Picture>& of_part = pictures.at(in.number<std::size_t>());
      of_part.push_back({.name = in.text(),
                         .bytes = in.number<std::uintmax_t>(),
                         .modified = Time(Time::duration(in.number<Time::rep>()))});
    }
  }
  return pictures;
}

}  // namespace

Picture describe_picture(const Path& file, std::string name) {
  std::error_code error;  // Reading the file reports it.
  return {.name = std::move(name),
          .bytes = std::filesystem::file_size(file, error),
          .modified = std::filesystem::last_write_time(file, error)};
}

bool is_picture(const Path& file) {
  const std::string extension = extension_of(file);
  return extension.empty() ? begins_as_image(file) : std::ranges::count(kExtensions, extension) > 0;
}

Listing list_classes(const DataContext& context, const Path& folder,
                     std::vector<std::string>& classes, bool learn,
                     std::vector<std::string>& warnings) {
  std::vector<Path> subfolders;
  std::int64_t loose = 0;
  OtherImages others;
  for (const auto& entry : list_folder(folder)) {
    std::error_code error;
    if (entry.is_directory(error)) {
      subfolders.push_back(entry.path());
    } else if (is_picture(entry.path())) {
      ++loose;
    } else if (!extension_of(entry.path()).empty()) {  // Not a README or a LICENSE.
      count_if_other_image(entry.path(), others);
    }
  }
  std::map<std::string, std::int64_t> labels;
  for (const std::string& name : classes) labels.emplace(name, labels.size());
  Listing listing{folder};
  auto subfolder = subfolders.begin();
  for (std::vector<Picture>& pictures : list_parts(context, folder, subfolders, others)) {
    const Path& path = *subfolder++;
    const std::string name = class_name(path);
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
  warn_of(others, folder, warnings);
  return listing;
}

Listing list_unlabelled(const DataContext& context, const Path& path,
                        std::vector<std::string>& warnings) {
  if (!is_folder(path)) return {path.parent_path(), {describe_picture(path, path.filename())}};
  OtherImages others;
  Listing listing{path, std::move(list_parts(context, path, {path}, others)[0])};
  warn_of(others, path, warnings);
  return listing;
}

}  // namespace allstep::trainer
