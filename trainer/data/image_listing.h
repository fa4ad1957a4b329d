#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/dataset.h"

namespace allstep::trainer {

struct Picture {
  std::string name;  ///< Its path below the folder.
  std::int64_t label = 0;
  std::uintmax_t bytes = 0;                  ///< As the rank that listed it saw it.
  std::filesystem::file_time_type modified;  ///< As the rank that listed it saw it.
};

struct Listing {
  Path folder;
  std::vector<Picture> pictures;
};

/// A picture of class 0, with the size and time that `file` has now.
Picture describe_picture(const Path& file, std::string name);

/// Goes by the extension, and by the content if there is none.
bool is_picture(const Path& file);

/// Collective, and each class is listed by one rank. With `learn`, the classes are those that it
/// finds.
Listing list_classes(const DataContext& context, const Path& folder,
                     std::vector<std::string>& classes, bool learn,
                     std::vector<std::string>& warnings);

/// Collective. One file, or all pictures below a folder.
Listing list_unlabelled(const DataContext& context, const Path& path,
                        std::vector<std::string>& warnings);

/// The size of the first picture that can be read, for a config that sets no size.
Shape first_size(const Listing& listing);

/// Collective. Reads the listed pictures. If they are `labelled`, bad files are refused or noted in
/// `skipped` at once, and with no good one there is no source.
std::shared_ptr<const Source> image_source(const DataContext& context, const Signature& signature,
                                           Listing listing, bool labelled,
                                           std::vector<std::string>& skipped);

}  // namespace allstep::trainer
