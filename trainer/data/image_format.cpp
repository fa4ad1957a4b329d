// data.format = "images": a folder of JPEG and PNG files for each class.
#include <algorithm>
#include <chrono>
#include <map>

#include "common/hash.h"
#include "trainer/data/file_watch.h"
#include "trainer/data/formats.h"
#include "trainer/data/image_listing.h"
#include "trainer/report/files.h"

namespace allstep::trainer {
namespace {

Image load(const Path& file, const DecodeOptions& options) {
  std::optional<Bytes> bytes;
  try {
    return decode_image(bytes.emplace(Bytes::map(file)).view(), options);
  } catch (const InputError& error) {
    // Errors of the file system name the file themselves.
    throw BadFile(bytes ? concat("cannot read ", short_path(file), ": ", error.what())
                        : error.what());
  }
}

void check_size(const Path& file, const Image& image, const Transform& transform) {
  const Shape& shape = transform.shape();
  if (!transform.needs_equal_sizes()) return;
  if (image.upright_height() == shape[1] && image.upright_width() == shape[2]) return;
  refuse(short_path(file), " is ", image.upright_width(), " x ", image.upright_height(),
         " pixels, but the first training image is ", shape[2], " x ", shape[1],
         "; set data.resize");
}

/// Throws if this host's copy of a file differs from the one that another rank has listed.
void check_same_file(const DataContext& context, const Path& file, const Picture& picture) {
  std::error_code error;
  if (context.ranks == 1 || std::filesystem::file_size(file, error) == picture.bytes) return;
  refuse("the ranks see different data: ", short_path(file), " has ",
         counted(static_cast<std::int64_t>(picture.bytes), "byte"), ", but not on rank ",
         context.rank);
}

/// Collective. Looks at each file's header and end, and refuses or leaves out the bad ones.
void drop_bad_files(const DataContext& context, const Transform& transform, Listing& listing,
                    std::vector<std::string>& skipped) {
  std::vector<std::string> findings;
  for (std::size_t i = context.rank; i < listing.pictures.size(); i += context.ranks) {
    const Path file = listing.folder / listing.pictures[i].name;
    check_same_file(context, file, listing.pictures[i]);
    try {
      check_size(file, load(file, {.probe = true}), transform);
    } catch (const BadFile& error) {
      findings.push_back(concat(i, " ", error.what()));
    }
  }
  std::map<std::size_t, std::string> bad;
  for (const std::string& finding : context.pool(findings)) {
    bad[std::stoull(finding)] = finding.substr(finding.find(' ') + 1);
  }
  if (!bad.empty() && !context.config.data.skip_bad_files) {
    refuse(bad.begin()->second, ".\nRemove ",
           bad.size() == 1 ? "it" : concat("all ", bad.size(), " bad files"),
           ", or set data.skip_bad_files = true.");
  }
  for (const auto& [index, reason] : bad) {
    listing.pictures[index].name.clear();
    skipped.push_back(reason);
  }
  std::erase_if(listing.pictures, [](const Picture& picture) { return picture.name.empty(); });
}

class ImageSource : public Source {
 public:
  ImageSource(Listing listing, Transform transform)
      : listing_(std::move(listing)), transform_(std::move(transform)) {}

  std::int64_t size() const override { return std::ssize(listing_.pictures); }

  std::int64_t read(std::int64_t index, Augmentation seed, Slot input, Slot target) const override {
    const Path file = listing_.folder / listing_.pictures[index].name;
    const Image image = load(file, {.enough = transform_.enough_pixels()});
    check_unchanged(file, listing_.pictures[index]);
    check_size(file, image, transform_);
    const auto apply = [&]<typename Pixel>(const std::vector<Pixel>& pixels, double white) {
      const PixelView<Pixel> stored{pixels.data(),
                                    image.channels,
                                    image.height,
                                    image.width,
                                    1,
                                    image.width * image.channels,
                                    image.channels,
                                    white};
      with_reals(input, [&](auto* out) {
        transform_.apply(stored.upright(image.orientation), seed, out);
      });
    };
    image.wide.empty() ? apply(image.narrow, 255) : apply(image.wide, 65535);
    *std::get<std::int64_t*>(target) = listing_.pictures[index].label;
    return 1;
  }

  std::optional<std::string> name(std::int64_t index) const override {
    return listing_.pictures[index].name;
  }

  std::int64_t label(std::int64_t index) const override { return listing_.pictures[index].label; }

  /// A hash of the files' names and sizes: reading every file would take as long as an epoch.
  std::uint64_t fingerprint() const override {
    std::uint64_t hash = 0;
    for (const Picture& picture : listing_.pictures) {
      hash = detail::mix(detail::stable_hash(picture.name, hash), picture.bytes);
    }
    return hash;
  }

 private:
  using Time = std::filesystem::file_time_type;

  /// A host's own copy has another time than the listed one, but none since the job began.
  void check_unchanged(const Path& file, const Picture& listed) const {
    std::error_code error;
    const Time modified = std::filesystem::last_write_time(file, error);
    const bool written =
        modified != listed.modified && modified >= opened_ && modified <= Time::clock::now();
    if (written || std::filesystem::file_size(file, error) != listed.bytes)
      refuse_changed_file(file);
  }

  /// The clock that stamps files lags by up to a tick.
  Time opened_ = Time::clock::now() - std::chrono::milliseconds(10);
  Listing listing_;
  Transform transform_;
};

/// The warning about images in other formats, for an error that comes before warnings are shown.
std::string last_warning(const Dataset& data) {
  return data.warnings.empty() ? "" : " (" + data.warnings.back() + ")";
}

/// The subfolder with one of the names, or an empty path.
Path subfolder(const Path& folder, const PartNames& names) {
  for (const auto& entry : list_folder(folder)) {
    const bool named = std::ranges::count(names, lower_case(entry.path().filename())) > 0;
    if (named && is_folder(entry.path())) return entry.path();
  }
  return {};
}

/// "train" is also a class of vehicles. As a part of the data, it holds folders and no images.
bool holds_classes(const Path& folder) {
  const auto entries = list_folder(folder);
  return std::ranges::any_of(entries, is_folder) && std::ranges::none_of(entries, is_picture);
}

}  // namespace

Shape first_size(const Listing& listing) {
  std::string first_problem;
  for (const Picture& picture : listing.pictures) {
    try {
      const Image image = load(listing.folder / picture.name, {.probe = true});
      return {image.channels, image.upright_height(), image.upright_width()};
    } catch (const BadFile& error) {
      if (first_problem.empty()) first_problem = error.what();
    }
  }
  refuse("no image in ", short_path(listing.folder), " can be read; ", first_problem);
}

std::shared_ptr<const Source> image_source(const DataContext& context, const Signature& signature,
                                           Listing listing, bool labelled,
                                           std::vector<std::string>& skipped) {
  Transform transform(context.config, signature.input);
  // A bad file keeps its row among the predictions, so it is left for the loader to find.
  if (labelled) drop_bad_files(context, transform, listing, skipped);
  if (listing.pictures.empty()) return nullptr;
  return std::make_shared<ImageSource>(std::move(listing), std::move(transform));
}

Dataset open_images(const DataContext& context) {
  require_image_support();
  const Config& config = context.config;
  const Path& root = config.data.path;
  const Path train = subfolder(root, kTrainNames);
  const bool has_parts = !train.empty() && holds_classes(train);

  Dataset data;
  std::vector<std::string>& classes = data.signature.class_names;
  Listing listing =
      list_classes(context, has_parts ? train : root, classes, /*learn=*/true, data.warnings);
  if (classes.size() < 2) {
    refuse(config.document.origin("data.path"), ": ", short_path(listing.folder),
           " must have a subfolder of JPEG or PNG files for each class, and has ",
           classes.empty() ? "none" : "only " + classes[0], last_warning(data));
  }
  data.signature.outputs = std::ssize(classes);
  data.signature.input = Transform::picture_shape(config.data, first_size(listing));
  data.train.source =
      image_source(context, data.signature, std::move(listing), /*labelled=*/true, data.skipped);
  if (!has_parts) return data;
  for (const auto& [part, names] :
       {std::pair(&data.validation, &kValidationNames), {&data.test, &kTestNames}}) {
    const Path folder = subfolder(root, *names);
    if (folder.empty()) continue;
    listing = list_classes(context, folder, classes, /*learn=*/false, data.warnings);
    part->source =
        image_source(context, data.signature, std::move(listing), /*labelled=*/true, data.skipped);
  }
  return data;
}

Dataset open_images(const DataContext& context, const Signature& signature, const Path& path,
                    bool labelled) {
  require_image_support();
  if (signature.input.size() != 3) refuse("the model in output.dir was not trained on images");
  Dataset data{signature};
  Listing listing = labelled ? list_classes(context, path, data.signature.class_names,
                                            /*learn=*/false, data.warnings)
                             : list_unlabelled(context, path, data.warnings);
  if (listing.pictures.empty()) {
    refuse(short_path(path), " has no JPEG or PNG files",
           labelled ? " in subfolders named after the classes" : "", last_warning(data));
  }
  data.test.source = image_source(context, signature, std::move(listing), labelled, data.skipped);
  return data;
}

}  // namespace allstep::trainer
